train: wmt14-en-de/train
valid: wmt14-en-de/newstest2013
test: wmt14-en-de/newstest2014
