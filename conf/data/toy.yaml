toy: true
train: toy/train
valid: toy/valid
test: toy/test
source: src
target: tgt
vocab_size: 300
batch_tokens: 500
