//! What long text and greedy templates cost, under an allocator with a cap. One test, so that nothing else counts.

#[allow(dead_code)]
mod fixtures;

use std::alloc::System;

use cap::Cap;
use portfire_text::Message;

use fixtures::{Model, assert_error};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

/// Past the cap, the test aborts.
fn within<T>(mebibytes: usize, work: impl FnOnce() -> T) -> T {
    ALLOCATOR.set_limit(ALLOCATOR.allocated() + (mebibytes << 20)).unwrap();
    let result = work();
    ALLOCATOR.set_limit(usize::MAX).unwrap();
    result
}

/// Each would take gigabytes. `big` is a megabyte, and `own` a namespace.
const GREEDY: [&str; 24] = [
    "{% for i in range(40) %}{% set own.text = own.text + own.text %}{% endfor %}",
    "{% for i in range(40) %}{% set own.text = own.text ~ own.text %}{% endfor %}",
    "{% for i in range(40) %}{% set own.text = own.text | tojson %}{% endfor %}",
    "{% for i in range(40) %}{% set own.list = own.list + own.list %}{% endfor %}{{ own.list | list }}",
    "{% for i in range(40) %}{% set own.list = [own.list, own.list] %}{% endfor %}{{ own.list | upper }}",
    "{% for i in range(40) %}{% set own.list = {1: own.list, 2: own.list} %}{% endfor %}{{ own.list ~ '' }}",
    "{% for i in range(40) %}{% set own.list = dict(a=own.list, b=own.list) %}{% endfor %}{{ own.list }}",
    "{% for i in range(9999) %}{% set own.list = own.list + [big[i:]] %}{% endfor %}",
    "{% set all %}{% for i in range(9999) %}{{ big }}{% endfor %}{% endset %}",
    "{% macro all() %}{% for i in range(99999) %}RAW{% endfor %}{% endmacro %}{{ all() | length }}",
    "{% block all %}{% for i in range(40) %}{% set own.text = own.text + own.text %}{% endfor %}{% endblock %}",
    "{% macro deep(text) %}{% set a, b = text ~ 1, text ~ 2 %}{{ deep(a) }}{% endmacro %}{{ deep(big * 7) }}",
    "{{ 'a' * 99999999 ~ 'a' * 99999999 ~ 'a' * 99999999 }}",
    "{{ ([1] * 9999999999) | list }}",
    "{{ big | replace('a', big) }}",
    "{{ big.replace('', big) }}",
    "{{ range(99999) | join(big) }}",
    "{{ big.join(range(99999)) }}",
    "{{ 'a\nb' | indent(width=9999999999) }}",
    "{{ '%9999999999d' | format(1) }}",
    "{{ ('{0}' * 9999).format(big) }}",
    "{{ [1] | batch(9999999999, 0) }}",
    "{{ range(9999) | map('string') | map('replace', '', big) | list }}",
    "{{ range(99999) | list | tojson(separators=(big, ':')) }}",
];

#[test]
fn memory_grows_no_faster_than_the_input() {
    for greedy in GREEDY {
        println!("{greedy}");
        let start = "{% set big = 'a' * 1000000 %}{% set own = namespace(text='\"', list=[1]) %}";
        let source = start.to_owned() + &greedy.replace("RAW", &"a".repeat(99_999));
        let template = Model::folder().with("chat_template.jinja", source).template(None);
        assert_error(within(160, || template.render(&[Message::user("a")])), &["memory", "16 MiB"]);
    }

    let text = "a ".repeat(2 << 20);
    for model in [Model::real("smollm2"), Model::real("smollm2-q4_0.gguf"), Model::llama_folder()] {
        let tokenizer = model.tokenizer();
        assert!(within(64, || tokenizer.encode(&text)).unwrap().len() > text.len() / 2);
    }
}
