train: wmt16-en-ro/train
valid: wmt16-en-ro/newsdev2016
test: wmt16-en-ro/newstest2016
target: ro
