# @package _global_
# whisper-small, drafted by whisper-tiny, transcribes LibriSpeech; task=transcribe takes your own recordings.
name: whisper_librispeech
task: evaluate
verifier:
  path: openai/whisper-small
drafter:
  path: openai/whisper-tiny
data:
  test: speech/librispeech
  source: audio
  target: text
  limit: 42
evaluation:
  systems: [greedy, specdec]
  metric: wer
