// Attention in bfloat16, for x86-64 processors that multiply it.
#pragma once

#include "kernels.h"

namespace omni {

bool can_attend_bfloat16();

// Each float of the call is a pair of bfloat16, and its dimensions count pairs. The scale must be
// positive.
void attend_bfloat16(const Attention& call, int threads);
void attend_blocks_bfloat16(const BlockSparseAttention& call, int threads);

}  // namespace omni
