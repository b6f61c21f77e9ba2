valid: wikitext/wiki.valid.raw
test: wikitext/wiki.test.raw
source: prompt
target: continuation
