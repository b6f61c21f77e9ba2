import random

import pytest
import sacrebleu

from specdec.evaluation.scores import agreement, bleu, moses_tokenised, p_values, paper_bleu, rouge, sentence_lines

REFERENCES = ["Die US-Regierung plant, die Brücke am Montag zu öffnen.", "Ein Hund läuft über die grüne Wiese."]
OUTPUTS = ["Die EU-Regierung plant, die Brücke am Montag zu öffnen.", "Ein Hund rennt über die grüne Wiese."]


def test_bleu_is_sacrebleus_with_its_signature():
    values, signature = bleu(OUTPUTS, REFERENCES)
    assert values == {"bleu": sacrebleu.corpus_bleu(OUTPUTS, [REFERENCES]).score}
    assert signature.startswith("sacreBLEU nrefs:1|case:mixed") and "tok:13a" in signature


def test_empty_outputs_score_zero():
    assert bleu(["", ""], REFERENCES).values["bleu"] == 0
    assert set(rouge(["", ""], REFERENCES).values.values()) == {0}


def test_moses_splits_punctuation_and_leaves_compounds_and_abbreviations():
    assert moses_tokenised(['Die US-Wahl, bzw. "A & B".'], "de") == ['Die US-Wahl , bzw. " A & B " .']


def test_compound_splitting_makes_three_tokens_of_each_inner_hyphen():
    scores = paper_bleu(["a b c d x-f - g"], ["a b c d e-f - g"])
    # Seven tokens, of which the fifth is wrong; then nine, of which the fifth is.
    assert scores["bleu_tokenised"] == pytest.approx(100 * (6 / 7 * 4 / 6 * 2 / 5 * 1 / 4) ** 0.25)
    assert scores["bleu_compound_split"] == pytest.approx(100 * (8 / 9 * 6 / 8 * 4 / 7 * 2 / 6) ** 0.25)


def test_agreement_is_bleu_against_greedy_and_full_for_equal_outputs_however_short():
    assert agreement(OUTPUTS, REFERENCES) == bleu(OUTPUTS, REFERENCES).values["bleu"]
    assert agreement(["Ja."], ["Ja."]) == 100


def test_only_a_real_difference_is_significant():
    generator = random.Random(0)
    references = [" ".join(generator.choices("abcdefghij", k=12)) for _ in range(60)]

    def spoilt(share):
        return [" ".join("x" if generator.random() < share else word for word in line.split()) for line in references]

    beam = spoilt(0.2)
    systems = {"worse": spoilt(0.5), "alike": spoilt(0.2), "same": beam}
    p = p_values(systems, beam, references)
    assert p["worse"] < 0.01 and 0.05 < p["alike"] < 1 and p["same"] == 1
    assert p_values(systems, beam, references) == p


def test_rouge_is_stemmed():
    assert rouge(["the dog runs"], ["the dogs running"]).values["rouge2"] == 100


def test_rouge_lsum_forgives_the_order_of_sentences():
    values = rouge(["Prices fell. The bridge opens today."], ["The bridge opens today.\nPrices fell."]).values
    assert values["rougeLsum"] == 100 and values["rougeL"] == pytest.approx(100 * 4 / 6)


def test_sentences_do_not_end_at_abbreviations_or_initials():
    text = 'Dr. J. Smith left at 3.5 mph. "Why?" He smiled.'
    assert sentence_lines(text).split("\n") == ["Dr. J. Smith left at 3.5 mph.", '"Why?"', "He smiled."]
