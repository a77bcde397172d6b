import json
import math
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from conftest import DATA, Server, expected, serve
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def chat(server, messages=QUESTION, **options):
    options = {"model": "any", "temperature": 0, "max_completion_tokens": 12} | options
    return server.openai.chat.completions.create(messages=messages, **options)


def complete(server, prompt="One, two, three,", **options):
    options = {"model": "any", "temperature": 0, "max_tokens": 8} | options
    return server.openai.completions.create(prompt=prompt, **options)


def test_models(server):
    names = [model.id for model in server.openai.models.list()]
    assert names == ["smollm2-q8_0.gguf", "minilm", "whisper-tiny"]
    assert server.openai.models.retrieve("minilm").id == "minilm"
    with pytest.raises(openai.NotFoundError, match="smollm2"):
        chat(server, model="minilm")


def test_a_stream_says_what_the_whole_reply_does(server):
    whole = ChatCompletion.model_validate(chat(server).to_dict())
    assert "Paris" in whole.choices[0].message.content
    stream = chat(server, stream=True, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(it.delta.content or "" for it in choices) == whole.choices[0].message.content
    assert [it.finish_reason for it in choices if it.finish_reason] == [choices[-1].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    body = {"messages": QUESTION, "stream": True, "max_tokens": 1}
    assert server.call("/v1/chat/completions", body)[1].endswith("data: [DONE]\n\n")


def test_a_stop_string_may_span_tokens(server):
    choice = chat(server, stop=["e is P"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of Franc", "stop")


def test_messages_as_clients_write_them(server):
    parts = [{"type": "text", "text": QUESTION[0]["content"]}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    reply = chat(server, messages, stop=None, n=None, extra_body={"unheard_of": 1, "top_k": -1})
    assert "Paris" in reply.choices[0].message.content


def test_log_probabilities_are_those_of_transformers(server):
    case = next(case for case in expected("smollm2-q8_0") if case.get("chat"))
    messages = [{"role": "user", "content": case["chat"]}]
    reply = chat(server, messages, logprobs=True, top_logprobs=2, max_completion_tokens=1)
    assert reply.usage.prompt_tokens == len(case["prompt_tokens"])
    [first] = reply.choices[0].logprobs.content
    assert bytes(first.bytes).decode() == first.token == first.top_logprobs[0].token
    want = [logprob for _, logprob in case["logprobs"][0][:2]]
    assert [it.logprob for it in first.top_logprobs] == pytest.approx(want, abs=0.35)


def test_a_second_turn_prefills_only_its_new_tokens(server):
    messages = [{"role": "user", "content": "Name a fruit that is yellow."}]
    first = chat(server, messages)
    chat(server)
    again = [*messages, first.choices[0].message, {"role": "user", "content": "And another?"}]
    cached = chat(server, again).usage.prompt_tokens_details.cached_tokens
    assert cached >= first.usage.total_tokens - 1


def test_completions(server):
    whole = Completion.model_validate(complete(server, logprobs=1).to_dict()).choices[0]
    assert whole.text.startswith(" four") and whole.finish_reason == "length"
    assert "".join(whole.logprobs.tokens) == whole.text
    assert whole.logprobs.text_offset[:2] == [16, 21]
    assert "".join(it.choices[0].text for it in complete(server, stream=True)) == whole.text
    stopped = complete(server, stop=["our,"], echo=True).choices[0]
    assert (stopped.text, stopped.finish_reason) == ("One, two, three, f", "stop")
    both = complete(server, [[5, 6], [7]], n=2, max_tokens=1)
    assert ([it.index for it in both.choices], both.usage.prompt_tokens) == ([0, 1, 2, 3], 3)


def test_a_seed_repeats_and_choices_differ(server):
    def texts(seed):
        return [it.text for it in complete(server, "Once", temperature=1, n=3, seed=seed).choices]

    assert texts(-7) == texts(-7) != texts(9)
    assert len(set(texts(9))) == 3


def test_bias_and_penalties(server):
    assert complete(server, logit_bias={"7042": 100}, max_tokens=2).choices[0].text == " Paris" * 2
    free, penalised = (
        complete(server, max_tokens=24, frequency_penalty=penalty).choices[0].text
        for penalty in [0, 2]
    )
    assert free.count(",") > penalised.count(",") > 0


FAR_APART = "Paris is the capital of France. " + "la " * 70 + "\nThe capital of France is"


@pytest.mark.parametrize(
    ("prompt", "fields", "want"),
    [
        (FAR_APART, {"repeat_penalty": 2}, " Paris. The"),
        (FAR_APART, {"repetition_penalty": 2}, " Paris, which"),
        (
            "red green blue " * 2 + "red green",
            {"repeat_penalty": 2, "repeat_last_n": 2},
            " blue red green",
        ),
    ],
)
def test_repetition_penalties_are_those_of_llama_cpp(
    server: Server, prompt: str, fields: dict[str, int], want: str
) -> None:
    """The texts are llama-server's on this file; the second, with a window of all the prompt."""
    assert complete(server, prompt, max_tokens=3, extra_body=fields).choices[0].text == want


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_call_its_result_and_the_reply(server, is_streamed):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    named = {"type": "function", "function": {"name": "weather"}}
    options = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0}
    completions = server.openai.chat.completions
    if is_streamed:
        with completions.stream(tool_choice=named, **options) as stream:
            choice = stream.get_final_completion().choices[0]
    else:
        reply = completions.create(tool_choice="required", parallel_tool_calls=False, **options)
        choice = reply.choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Paris"},
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Paris."}
    messages += [choice.message.to_dict(), result]
    reply = chat(server, messages, tools=TOOLS, tool_choice="none", max_completion_tokens=40)
    assert "snow" in reply.choices[0].message.content


def test_a_hundred_sampled_replies_fit_their_schema(server):
    schema = {
        "$defs": {"age": {"type": "integer", "minimum": 3, "maximum": 17}},
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 8},
            "ages": {"type": "array", "items": {"$ref": "#/$defs/age"}, "maxItems": 2},
        },
        "required": ["name", "ages"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    options = {"n": 100, "temperature": 1.2, "seed": 1, "max_completion_tokens": 99}
    texts = [it.message.content for it in chat(server, response_format=wanted, **options).choices]
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert len(texts) == 100 and len(set(texts)) > 50
    reply = chat(server, response_format={"type": "json_object"}, max_completion_tokens=3)
    assert reply.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_those_of_sentence_transformers(server, options):
    cases = expected("minilm") * 20
    texts = [case["text"] for case in cases]
    reply = server.openai.embeddings.create(model="any", input=texts, **options)
    for case, entry in zip(cases, reply.data, strict=True):
        assert math.dist(entry.embedding, case["embedding"]) < 0.01


def test_transcriptions_while_a_chat_runs(server):
    def hear(**options):
        file = DATA / "speech/stereo.m4a"
        return server.openai.audio.transcriptions.create(model="whisper-1", file=file, **options)

    with ThreadPoolExecutor() as pool:
        heard, reply = pool.submit(hear), pool.submit(chat, server)
    text = heard.result().text
    assert "cup of tea" in text and "Paris" in reply.result().choices[0].message.content
    *deltas, done = hear(stream=True)
    assert "".join(event.delta for event in deltas) == done.text == text
    verbose = hear(response_format="verbose_json", timestamp_granularities=["word"], language="en")
    assert verbose.words[-1].word == "tea." and 5 < verbose.duration < 7
    assert hear(response_format="srt").startswith("1\n00:00:00,000 --> ")
    with pytest.raises(openai.BadRequestError, match="not audio"):
        server.openai.audio.translations.create(model="any", file=("a.wav", b"<html>" * 99))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 129}, "from 1 to 128"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p: invalid type"),
        ({"logit_bias": {"49152": 1}}, "outside the vocabulary"),
        ({"stop": ["a"] * 65}, "64 stop strings"),
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "king", "content": ""}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a " * 3000}]}, "tokens > 2048"),
        ({"messages": [{"role": "user", "content": "a " * 3000000}]}, "bytes, for a context"),
        ({"tool_choice": "required"}, "needs `tools`"),
        ({"schema": {"$ref": "file:///schema.json"}}, "cannot be enforced"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"enum": list(range(99999))}}, "256 KiB"),
    ],
)
def test_refusals(server, options, cause):
    if "schema" in options:
        options = {"response_format": {"type": "json_schema", "json_schema": options}}
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(server, **options)


def test_granite_calls_a_tool_of_its_own_accord():
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with serve(["granite"], "--context 1024 --cache-tokens 1024") as server:
        reply = chat(server, messages, tools=TOOLS, max_completion_tokens=60)
    [call] = reply.choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
