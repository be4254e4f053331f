// An AudioWorklet that posts the microphone's sound as 16-bit PCM, 40 ms at a time.
// It changes the rate itself, since not every browser can open a microphone at another one.

const MESSAGES_PER_SECOND = 25;
const FULL_SCALE = 32767;

registerProcessor("microphone", class extends AudioWorkletProcessor {
  constructor({ processorOptions: { rate } }) {
    super();
    this.rate = rate;
    this.samples = new Int16Array(rate / MESSAGES_PER_SECOND);
    this.count = 0; // The finished samples in `samples`.
    this.sum = 0; // The input so far in the next sample, weighted by its ticks.
    this.filled = 0; // The ticks in that sum.
  }

  // Each sample out is the mean of the input that it spans. A sample in is `rate` ticks long, and
  // a sample out `sampleRate` ticks.
  process([[input = []]]) {
    for (const value of input) {
      for (let ticksLeft = this.rate; ticksLeft > 0; ) {
        const share = Math.min(ticksLeft, sampleRate - this.filled);
        ticksLeft -= share;
        this.filled += share;
        this.sum += share * value;
        if (this.filled === sampleRate) this.emit();
      }
    }
    return true;
  }

  emit() {
    this.samples[this.count++] = FULL_SCALE * Math.max(-1, Math.min(1, this.sum / sampleRate));
    this.sum = this.filled = 0;
    if (this.count < this.samples.length) return;
    this.port.postMessage(this.samples);
    this.count = 0;
  }
});
