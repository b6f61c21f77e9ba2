# @package _global_
# t5-base, drafted by t5-small, translates English news into German.
defaults:
  - override /data: wmt14_ende

name: t5_ende
task: evaluate
verifier:
  path: google-t5/t5-base
drafter:
  path: google-t5/t5-small
decoding:
  prefix: "translate English to German: "
data:
  limit: 30
  samples:
    wmt14-en-de/newstest2014: news.en
