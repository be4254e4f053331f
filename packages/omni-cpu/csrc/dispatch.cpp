#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace omni {

namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }

std::vector<Kernels> supported_kernels() {
  std::vector<Kernels> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
      found.push_back(avx512::kernels);
    found.push_back(avx2::kernels);
  }
#endif
  found.push_back(portable::kernels);
  return found;
}

std::vector<std::string> integer_instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& kernels : supported_kernels()) names.push_back(kernels.name);
#if defined(__x86_64__)
  if (names[0] == "avx512" && __builtin_cpu_supports("avx512vnni"))
    names.insert(names.begin(), "avx512_vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.insert(names.begin(), "dotprod");
#elif defined(__aarch64__) && defined(__APPLE__)
  names.insert(names.begin(), "dotprod");
#endif
  return names;
}

}  // namespace omni
