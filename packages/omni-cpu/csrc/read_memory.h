// Reads memory as fast as it can, and does nothing with it. No decoding step can be faster.

void read_memory(const std::uint8_t* data, Index bytes, int threads) {
  typedef std::uint32_t AnyBits __attribute__((vector_size(4 * kLanes), aligned(1), may_alias));
  constexpr Index kTaskBytes = Index{1} << 20, kAheadBytes = 4096, kLineBytes = 64;
  parallel_for(ceil_div(bytes, kTaskBytes), threads, [&](Index task) {
    const Index end = std::min(bytes, (task + 1) * kTaskBytes);
    BitVec mixed{};
    for (Index line = task * kTaskBytes; line + kLineBytes <= end; line += kLineBytes) {
      __builtin_prefetch(data + line + kAheadBytes);
      OMNI_UNROLL for (Index i = 0; i < kLineBytes; i += sizeof mixed)
        mixed ^= *reinterpret_cast<const AnyBits*>(data + line + i);
    }
    [[maybe_unused]] volatile BitVec kept = mixed;
  });
}
