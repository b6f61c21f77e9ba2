train: multi30k/train
valid: multi30k/val
test: multi30k/test2016
vocab_size: 2000
batch_tokens: 1300
