#include <algorithm>

#include "gguf_weights.h"

namespace omni::gguf {

namespace avx512_vnni { extern const LinearKernel kernel; }
namespace avx2 { extern const LinearKernel kernel; }
namespace dotprod { extern const LinearKernel kernel; }
namespace portable { extern const LinearKernel kernel; }

LinearKernel linear_kernel(const std::string& isa) {
  static const std::vector<std::string> supported = integer_instruction_sets();
  if (!std::count(supported.begin(), supported.end(), isa))
    throw std::invalid_argument("this processor cannot run '" + isa + "'");
#if defined(__x86_64__)
  if (isa == "avx512_vnni") return avx512_vnni::kernel;
  // Every processor with AVX2 also has the float16 conversions.
  if (isa == "avx512" || isa == "avx2") return avx2::kernel;
#elif defined(__aarch64__)
  if (isa == "dotprod") return dotprod::kernel;
#endif
  return portable::kernel;
}

}  // namespace omni::gguf
