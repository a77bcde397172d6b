import portfire
from conftest import DATA, expected


def test_the_card_is_chosen_and_agrees_with_transformers():
    case = next(case for case in expected("smollm2") if case.get("prompt"))
    llm = portfire.Llm(DATA / "smollm2", context=64)
    assert llm.device == "hip:0"
    assert llm.generate(case["prompt"], max_tokens=2, temperature=0).tokens == case["tokens"][:2]
