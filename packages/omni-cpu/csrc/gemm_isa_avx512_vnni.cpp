#if defined(__x86_64__)
#define OMNI_ISA avx512_vnni
#define OMNI_TARGET "avx512f,avx512dq,avx512vl,avx512bw,avx512vnni,avx2,fma"
#define OMNI_LANES 16
#define OMNI_REGISTERS 32
#define OMNI_DOT_PRODUCT
#include "gemm_isa.h"
#endif
