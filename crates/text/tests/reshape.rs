//! A conversation changes its shape only as far as its template demands.

use portfire_text::{Call, Conversation, Message, Result, Turn};

use crate::fixtures::{Model, assert_error, expected};

const ALTERNATES: &str = "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}\
    {% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}{% endfor %}";
const SYSTEM_FIRST: &str =
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}";
const NO_SYSTEM: &str =
    "{% for m in messages if m.role == 'system' %}{{ raise_exception('system') }}{% endfor %}";
const ONE_CALL: &str =
    "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('one') }}{% endfor %}";
const DROPS_LATE_SYSTEM: &str =
    "{% set messages = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}";
const SHOW: &str = "{% for m in messages %}{{ ' ' if not loop.first }}{{ m.role[0] }}:{{ m.content | replace('\n\n', '+') }}\
    {% for call in m.tool_calls %}/{{ call.id }}{% endfor %}{% endfor %}";

/// A turn is its role's initial, a colon, its text, and each call after a slash. A result's text is its id.
fn shaped(rules: &[&str], turns: &str) -> Result<String> {
    let turn = |turn: &str| {
        let role =
            ["system", "user", "assistant", "tool"].into_iter().find(|role| role[..1] == turn[..1]).unwrap();
        let mut parts = turn[2..].split('/');
        let text = parts.next().unwrap();
        let calls =
            parts.map(|id| Call { id: id.into(), name: "f".into(), arguments: "{}".into() }).collect();
        Turn { calls, call_id: (role == "tool").then(|| text.into()), ..Turn::new(role, text) }
    };
    let model = Model::llama_folder().with("chat_template.jinja", rules.concat() + SHOW);
    let conversation =
        Conversation { turns: turns.split(' ').map(turn).collect(), ..Conversation::default() };
    Ok(model.template(None).prompt(&model.tokenizer(), conversation)?.to_string())
}

#[test]
fn what_a_template_takes_is_left_alone() {
    let model = Model::real("smollm2");
    let tokens = model.template(None).encode(&model.tokenizer(), &[Message::user("a"), Message::user("a")]);
    assert_eq!(tokens.unwrap(), expected::<Vec<u32>>("/chats/twice"));
    let turns = "s:1 s:2 u:3 u:4 s:5 a:6/x/y t:x t:y u:7";
    assert_eq!(shaped(&[], turns).unwrap(), turns);
}

#[test]
fn only_what_it_refuses_is_changed() {
    for (rules, turns, wanted) in [
        (&[ALTERNATES][..], "s:1 u:2 u:3 a:4 a:5 u:6", "s:1 u:2+3 a:4+5 u:6"),
        (&[ALTERNATES], "a:1 u:2", "u:... a:1 u:2"),
        (&[ALTERNATES, SYSTEM_FIRST], "s:1 u:2 a:/x/y t:x t:y u:3", "s:1 u:2 a:/x/y t:x t:y a:... u:3"),
        (&[SYSTEM_FIRST], "s:1 s:2 u:3 u:4 s:5", "s:1+2 u:3 u:4+5"),
        (&[SYSTEM_FIRST], "u:1 a:2 s:3 u:4", "u:1 a:2 u:3+4"),
        (&[SYSTEM_FIRST, ALTERNATES], "s:1 u:2 s:3 u:4", "s:1 u:2+3+4"),
        (&[DROPS_LATE_SYSTEM], "s:one s:two u:3 s:four", "s:one+two u:3+four"),
        (&[NO_SYSTEM], "s:1 u:2 u:3", "u:1+2 u:3"),
        (&[ONE_CALL], "u:1 u:2 a:3/x/y t:y t:x u:4", "u:1 u:2 a:3/x t:x a:/y t:y u:4"),
        (&[ONE_CALL], "u:1 a:/x/x t:x t:x", "u:1 a:/x t:x a:/x t:x"),
        (
            &[ONE_CALL, ALTERNATES, NO_SYSTEM],
            "s:1 u:2 u:3 a:/x/y t:x t:y s:4",
            "u:1+2+3 a:/x t:x a:/y t:y a:... u:4",
        ),
    ] {
        assert_eq!(shaped(rules, turns).unwrap(), wanted);
    }
}

#[test]
fn where_no_shape_helps_the_first_refusal_is_given() {
    assert_error(shaped(&[NO_SYSTEM, "{{ raise_exception('never') }}"], "s:1 u:2"), &["refuses", "system"]);
}
