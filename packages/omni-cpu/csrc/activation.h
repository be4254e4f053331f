// The norm and SiLU in front of a convolution, applied to each pixel as it is read.

struct Moments {
  double mean = 0, squares = 0;  // squares: the sum of squared distances from the mean
};

// Per-channel moments of a run of pixels. Sums are taken about the run's first pixel and over few
// values, so that a large mean does not cancel the variance.
void measure_pixels(const Convolution& call, Index sample, Index first, Index count,
                    Moments* moments) {
  constexpr Index kRun = 64;
  const Index channels = call.in_channels, padded = round_up(channels, kLanes);
  float* sums = scratch(Use::pixels, 2 * padded);
  float* squares = sums + padded;
  const float* pixels[kRun];
  for (Index done = 0; done < count; done += kRun) {
    const Index run = std::min(kRun, count - done);
    Index y = (first + done) / call.width, x = (first + done) % call.width;
    for (Index i = 0; i < run; ++i) {
      pixels[i] = call.input.pixel(sample, 0, y, x);
      if (++x == call.width) x = 0, ++y;
    }
    std::fill_n(sums, 2 * padded, 0.0f);
    for (Index i = 1; i < run; ++i)
      for (Index c = 0; c < channels; c += kLanes) {
        const Vec offset = load(pixels[i] + c, channels - c) - load(pixels[0] + c, channels - c);
        store(sums + c, load(sums + c) + offset);
        store(squares + c, load(squares + c) + offset * offset);
      }
    const double inverse = 1.0 / run, share = double(run) / (done + run);
    for (Index c = 0; c < channels; ++c) {
      const double offset = sums[c] * inverse;
      const double gap = pixels[0][c] + offset - moments[c].mean;
      moments[c].mean += gap * share;
      moments[c].squares += squares[c] - sums[c] * offset + gap * gap * done * share;
    }
  }
}

class Activation {
 public:
  Activation(const Convolution& call, int threads)
      : call_(call), padded_(round_up(call.in_channels, kLanes)) {
    if (call.norm == Norm::none) return;
    affine_.assign(call.batch * 2 * padded_, 0.0f);
    for (Index sample = 0; sample < call.batch; ++sample) {
      float* scale = &affine_[sample * 2 * padded_];
      for (Index c = 0; c < call.in_channels; ++c) {
        scale[c] = call.norm_weight.data ? call.norm_weight.of(sample)[c] : 1.0f;
        scale[padded_ + c] = call.norm_bias.data ? call.norm_bias.of(sample)[c] : 0.0f;
      }
    }
    if (call.norm == Norm::group) fold_group_statistics(threads);
  }

  // The activated pixel in whole vectors: `pixel` itself if that will do, else `buffer`.
  OMNI_INLINE const float* apply(const float* pixel, Index sample, float* buffer) const {
    const Index channels = call_.in_channels;
    const bool normed = call_.norm != Norm::none, gated = call_.silu;
    if (!normed && !gated && channels == padded_) return pixel;
    const float* scale = normed ? &affine_[sample * 2 * padded_] : nullptr;
    const float* shift = normed ? scale + padded_ : nullptr;
    const float gain = call_.norm == Norm::rms ? inverse_rms(pixel) : 1.0f;
    for (Index c = 0; c < channels; c += kLanes) {
      Vec value = load(pixel + c, channels - c);
      if (normed) value = value * gain * load(scale + c) + load(shift + c);
      store(buffer + c, gated ? silu(value) : value);
    }
    return buffer;
  }

 private:
  OMNI_INLINE float inverse_rms(const float* pixel) const {
    Vec squares{};
    for (Index c = 0; c < call_.in_channels; c += kLanes) {
      const Vec value = load(pixel + c, call_.in_channels - c);
      squares += value * value;
    }
    return 1.0f / std::sqrt(sum(squares) / call_.in_channels + call_.epsilon);
  }

  void fold_group_statistics(int threads) {
    // Parts depend on the image alone, so results do not change with batch size or threads.
    const Index pixels = call_.height * call_.width, channels = call_.in_channels;
    const Index part_size = std::max<Index>(128, ceil_div(pixels, 64));
    const Index parts = ceil_div(pixels, part_size), group_size = channels / call_.groups;
    const auto size_of = [&](Index part) { return std::min(part_size, pixels - part * part_size); };
    std::vector<Moments> moments(call_.batch * parts * channels);
    parallel_for(call_.batch * parts, threads, [&](Index task) {
      measure_pixels(call_, task / parts, task % parts * part_size, size_of(task % parts),
                     &moments[task * channels]);
    });
    for (Index sample = 0; sample < call_.batch; ++sample)
      for (Index first = 0; first < channels; first += group_size) {
        const Moments* group = &moments[sample * parts * channels + first];
        double mean = 0, variance = 0;
        for (Index part = 0; part < parts; ++part)
          for (Index c = 0; c < group_size; ++c)
            mean += group[part * channels + c].mean * size_of(part);
        mean /= pixels * group_size;
        for (Index part = 0; part < parts; ++part)
          for (Index c = 0; c < group_size; ++c) {
            const Moments& own = group[part * channels + c];
            variance += own.squares + (own.mean - mean) * (own.mean - mean) * size_of(part);
          }
        variance = std::max(variance / (pixels * group_size), 0.0);
        const double inverse = 1 / std::sqrt(variance + call_.epsilon);
        float* scale = &affine_[sample * 2 * padded_];
        for (Index c = first; c < first + group_size; ++c) {
          scale[c] *= inverse;
          scale[padded_ + c] -= mean * scale[c];
        }
      }
  }

  const Convolution& call_;
  Index padded_;
  std::vector<float> affine_;  // [sample][scale, shift][padded_]
};
