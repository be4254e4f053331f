// An AudioWorklet that posts the microphone's sound as 16-bit PCM, 40 ms at a time.
// It changes the rate itself, since not every browser can open a microphone at another one.

registerProcessor("microphone", class extends AudioWorkletProcessor {
  constructor({ processorOptions: { rate } }) {
    super();
    this.rate = rate;
    this.samples = new Int16Array(rate / 25);
    this.count = this.sum = this.filled = 0;
  }

  // Each sample out is the mean of the input that it spans. A sample in is `rate` ticks long, and
  // a sample out `sampleRate` ticks.
  process([[input = []]]) {
    for (const value of input) {
      for (let left = this.rate; left > 0; ) {
        const share = Math.min(left, sampleRate - this.filled);
        left -= share;
        this.filled += share;
        this.sum += share * value;
        if (this.filled === sampleRate) this.emit();
      }
    }
    return true;
  }

  emit() {
    this.samples[this.count++] = 32767 * Math.max(-1, Math.min(1, this.sum / sampleRate));
    this.sum = this.filled = 0;
    if (this.count < this.samples.length) return;
    this.port.postMessage(this.samples);
    this.count = 0;
  }
});
