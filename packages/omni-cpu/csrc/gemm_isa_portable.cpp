// The compiler's baseline: SSE2 on x86-64, NEON on Arm.
#define OMNI_ISA portable
#define OMNI_LANES 4
#if defined(__aarch64__)
#define OMNI_REGISTERS 32
#else
#define OMNI_REGISTERS 16
#endif
#include "gemm_isa.h"
