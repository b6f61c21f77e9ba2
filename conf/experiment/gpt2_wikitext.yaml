# @package _global_
# GPT-2, drafted by distilgpt2, continues paragraphs of WikiText; drafter.path=copy drafts from the prompt.
defaults:
  - override /data: wikitext

name: gpt2_wikitext
task: evaluate
verifier:
  path: openai-community/gpt2
drafter:
  path: distilbert/distilgpt2
decoding:
  max_new_tokens: 64
data:
  limit: 30
evaluation:
  systems: [greedy, specdec]
  metric: none
