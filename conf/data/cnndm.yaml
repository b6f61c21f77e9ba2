train: cnndm/train
valid: cnndm/validation
test: cnndm/test
source: article
target: highlights
tokenizer: facebook/bart-base
max_length: 1024
truncate: true
