# @package _global_
# Every weight starts at random.
drafter:
  inherit: nothing
