#if defined(__x86_64__)
#define OMNI_ISA avx2
#define OMNI_TARGET "avx2,fma"
#define OMNI_LANES 8
#define OMNI_REGISTERS 16
#include "gemm_isa.h"
#endif
