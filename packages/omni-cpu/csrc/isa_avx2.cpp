#if defined(__x86_64__)
#define OMNI_ISA avx2
#define OMNI_TARGET "avx2,fma,f16c"
#define OMNI_LANES 8
#define OMNI_REGISTERS 16
#include "isa.h"
#endif
