#if defined(__aarch64__)
#define OMNI_ISA dotprod
#if !defined(__ARM_FEATURE_DOTPROD)
#define OMNI_TARGET "arch=armv8.2-a+dotprod"
#endif
#define OMNI_LANES 4
#define OMNI_ARM_DOT
#include "gguf_isa.h"
#endif
