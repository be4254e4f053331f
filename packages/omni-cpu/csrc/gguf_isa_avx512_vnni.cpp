#if defined(__x86_64__)
#define OMNI_ISA avx512_vnni
#define OMNI_TARGET "avx512vnni,avx512f,avx512dq,avx512vl,avx512bw,avx2,fma"
#define OMNI_LANES 16
#include "gguf_isa.h"
#endif
