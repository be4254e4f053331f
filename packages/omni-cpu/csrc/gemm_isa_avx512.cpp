#if defined(__x86_64__)
#define OMNI_ISA avx512
#define OMNI_TARGET "avx512f,avx512dq,avx512vl,avx512bw,avx2,fma"
#define OMNI_LANES 16
#define OMNI_REGISTERS 32
#include "gemm_isa.h"
#endif
