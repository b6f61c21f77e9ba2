# @package _global_
# Only the embeddings and the encoder start from the verifier's, as in the paper.
drafter:
  inherit: encoder
