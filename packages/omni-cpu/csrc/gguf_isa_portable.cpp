// The compiler's baseline: SSE2 on x86-64, NEON on Arm.
#define OMNI_ISA portable
#define OMNI_LANES 4
#include "gguf_isa.h"
