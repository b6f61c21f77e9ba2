valid: cnndm/validation.jsonl
test: cnndm/test.jsonl
source: article
target: highlights
