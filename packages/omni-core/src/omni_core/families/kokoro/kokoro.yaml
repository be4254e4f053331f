# Kokoro: reads text aloud in natural voices, in English and five other languages.
version: 1
stages:
  - stage_id: 0
    kind: speech
    model: onnx-community/Kokoro-82M-v1.0-ONNX
