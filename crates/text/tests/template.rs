use portfire_text::{Call, ChatTemplate, Conversation, Message, Result, Turn};
use serde_json::json;

use crate::fixtures::{Model, assert_error, data, expected};

fn conversation() -> Vec<Message> {
    expected("/conversation")
}

fn render(template: &str) -> Result<String> {
    Model::llama_folder().with("chat_template.jinja", template).template(None).render(&conversation())
}

#[test]
fn a_real_template_gives_the_tokens_of_transformers() {
    for model in [Model::real("smollm2"), Model::real("smollm2-q4_0.gguf")] {
        let (template, tokenizer) = (model.template(None), model.tokenizer());
        let encode = |messages: &[Message]| template.encode(&tokenizer, messages).unwrap();
        assert_eq!(encode(&conversation()), expected::<Vec<u32>>("/smollm2_chat"));
        assert_eq!(encode(&conversation()[3..]), expected::<Vec<u32>>("/smollm2_user_only"));
    }
}

#[test]
fn templates_render_as_in_transformers() {
    for name in ["whitespace.jinja", "methods.jinja", "values.jinja"] {
        let (template, wanted) =
            (data(&format!("templates/{name}")), expected::<String>(&format!("/rendered/{name}")));
        assert_eq!(render(&template).unwrap(), wanted, "{name}");
        let from_windows = format!("\u{feff}{}", template.replace('\n', "\r\n"));
        assert_eq!(render(&from_windows).unwrap(), wanted, "{name} with CRLF");
    }
}

fn of_file(name: &str) -> ChatTemplate {
    Model::folder().with("chat_template.jinja", data(&format!("templates/{name}"))).template(None)
}

#[test]
fn a_template_sees_brackets_as_they_were_typed() {
    let rendered = of_file("brackets.jinja").render(&expected::<Vec<Message>>("/chats/brackets")).unwrap();
    assert_eq!(rendered, expected::<String>("/chats/brackets.jinja"));
}

#[test]
fn numbers_reach_a_template_whole() {
    let numbers: String = expected("/chats/numbers");
    let call = Call { id: String::new(), name: "f".into(), arguments: numbers.clone() };
    let turns = vec![Turn::new("user", "a"), Turn { calls: vec![call], ..Turn::new("assistant", "") }];
    let conversation = Conversation { turns, tools: vec![numbers], ..Conversation::default() };
    let rendered = of_file("calls.jinja").render_all(&conversation).unwrap();
    assert_eq!(rendered, expected::<String>("/chats/calls.jinja"));
}

#[test]
fn a_final_message_is_continued_where_the_template_puts_it() {
    let begun =
        || Conversation { continues: true, ..[Message::user("a"), Message::assistant("Well, ")][..].into() };
    let model = Model::real("smollm2");
    let (template, tokenizer) = (model.template(None), model.tokenizer());
    let tokens = template.encode_prompt(&tokenizer, &template.prompt(&tokenizer, begun()).unwrap()).unwrap();
    assert_eq!(tokens, expected::<Vec<u32>>("/chats/continued"));
    let trimming = Model::llama_folder().template(Some("llama3"));
    assert!(trimming.render_all(&begun()).unwrap().ends_with("assistant<|end_header_id|>\n\nWell,"));
    let deaf = Model::folder().with("chat_template.jinja", "a").template(None);
    assert_error(deaf.render_all(&begun()), &["to be continued"]);
}

#[test]
fn the_template_named_tool_use_serves_tools() {
    let named = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
    let files = Model::folder().with("chat_template.jinja", "plain");
    std::fs::create_dir(files.path.join("additional_chat_templates")).unwrap();
    for model in [
        Model::folder().with("tokenizer_config.json", json!({"chat_template": named})),
        files.with("additional_chat_templates/tool_use.jinja", "tools"),
        Model::gguf(&[
            json!({"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}),
        ]),
    ] {
        let render =
            |tools| model.template(None).render_all(&Conversation { tools, ..Conversation::default() });
        assert_eq!([vec![], vec!["{}".into()]].map(|tools| render(tools).unwrap()), ["plain", "tools"]);
    }
}

#[test]
fn thinking_is_undefined_until_it_is_switched() {
    let source = "{% set enable_thinking = enable_thinking | default('undefined') %}{{ enable_thinking }}";
    let template = Model::folder().with("chat_template.jinja", source).template(None);
    let switched = |on| template.clone().with_thinking(on).unwrap().render(&[]).unwrap();
    assert_eq!(
        [template.render(&[]).unwrap(), switched(true), switched(false)],
        ["undefined", "True", "False"]
    );
}

#[test]
fn a_template_that_cannot_switch_thinking_says_so() {
    let mention = Model::folder().with("chat_template.jinja", "{# enable_thinking #}<think>");
    assert_error(mention.template(None).with_thinking(false), &["chat_template.jinja", "no thinking switch"]);
    assert_error(Model::real("smollm2").template(None).with_thinking(true), &["no thinking switch"]);
}

#[test]
fn strftime_now_gives_today() {
    let today = || chrono::Local::now().date_naive().to_string();
    let (before, rendered, after) = (today(), render("{{ strftime_now('%Y-%m-%d') }}").unwrap(), today());
    assert!(rendered == before || rendered == after, "{rendered}");
    assert_error(render("{{ strftime_now('%Q') }}"), &["%Q"]);
}

#[test]
fn a_template_is_found_wherever_models_keep_it() {
    let rendered = |model: &Model| model.template(None).render(&[]).unwrap();
    let model = Model::folder().with("chat_template.json", json!({"chat_template": "processor"}));
    assert_eq!(rendered(&model), "processor");
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    let model = model.with("tokenizer_config.json", json!({"chat_template": named}));
    assert_eq!(rendered(&model), "listed");
    let model = model.with("chat_template.jinja", "{{ bos_token }}beside");
    assert_eq!(rendered(&model), "beside");
    let model = model.with("special_tokens_map.json", json!({"bos_token": {"content": "<b>"}}));
    assert_eq!(rendered(&model), "<b>beside");

    let gguf = Model::sentencepiece(json!({"tokenizer.chat_template": "{{ bos_token }}gguf{{ eos_token }}"}));
    assert_eq!(rendered(&gguf), "<s>gguf</s>");
    let file = model.path.join("chat_template.jinja");
    assert_eq!(gguf.template(file.to_str()).render(&[]).unwrap(), "<s>beside");
}

#[test]
fn a_model_may_have_no_template() {
    let null = Model::folder().with("tokenizer_config.json", json!({"chat_template": null}));
    for model in [null, Model::llama_folder(), Model::sentencepiece(json!({}))] {
        assert!(ChatTemplate::load(&model.open(), None).unwrap().is_none());
    }
}

#[test]
fn a_chat_has_one_bos() {
    let bos_positions = |model: Model, choice| -> Vec<usize> {
        let tokens = model.template(choice).encode(&model.tokenizer(), &[Message::user("Hello")]).unwrap();
        (0..tokens.len()).filter(|&index| tokens[index] == 1).collect()
    };
    let folder = |template| Model::llama_folder().with("chat_template.jinja", template);
    let gguf = |template| Model::sentencepiece(json!({"tokenizer.chat_template": template}));
    let (with_bos, without) = ("{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}");
    assert_eq!(bos_positions(folder(with_bos), None), [0]);
    assert_eq!(bos_positions(gguf(with_bos), None), [0]);
    assert_eq!(bos_positions(gguf(without), None), [0]);
    for name in ["chatml", "llama2", "llama3", "mistral"] {
        assert_eq!(bos_positions(Model::llama_folder(), Some(name)), [0], "{name}");
    }
    // `transformers` adds nothing to what a template writes.
    assert_eq!(bos_positions(folder(without), None), [0; 0]);
}

#[test]
fn built_in_templates_write_the_published_formats() {
    let messages = [Message::system("S"), Message::user("U"), Message::assistant("A"), Message::user("V")];
    let model = Model::sentencepiece(json!({}));
    let rendered = |name| model.template(Some(name)).render(&messages).unwrap();
    assert_eq!(
        rendered("chatml"),
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n\
         <|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n"
    );
    assert_eq!(rendered("llama2"), "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]");
    assert_eq!(
        rendered("llama3"),
        "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>\
         <|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>\
         <|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>\
         <|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>\
         <|start_header_id|>assistant<|end_header_id|>\n\n"
    );
    assert_eq!(rendered("mistral"), "<s>[INST] S\n\nU [/INST] A</s>[INST] V [/INST]");
    for name in ["llama2", "mistral"] {
        assert_error(model.template(Some(name)).render(&messages[..1]), &["user message must follow"]);
    }
}

#[test]
fn a_bad_choice_is_refused_on_loading() {
    let model = Model::folder().with("broken.jinja", "\n{% if %}").with("empty.jinja", "");
    let load = |name: &str| ChatTemplate::load(&model.open(), model.path.join(name).to_str());
    assert_error(load("chatlm"), &["chatlm", "chatml, llama2, llama3, mistral"]);
    assert_error(load("broken.jinja"), &["broken.jinja", "syntax error", "line 2"]);
    assert_error(load("empty.jinja"), &["empty.jinja", "is empty"]);
}

#[test]
fn a_failing_template_says_why() {
    assert_error(
        render("{{ raise_exception('roles must alternate') }}"),
        &["refuses", "roles must alternate"],
    );
    let in_macro = "{% macro check() %}{{ raise_exception('no system role') }}{% endmacro %}{{ check() }}";
    assert_error(render(in_macro), &["refuses", "no system role"]);
    assert_error(render("{{ messages | novel }}"), &["chat_template.jinja", "novel", "--chat-template"]);
    let unnamed = json!({"chat_template": [{"name": "rag", "template": "x"}]});
    let model = Model::folder().with("tokenizer_config.json", unnamed);
    assert_error(ChatTemplate::load(&model.open(), None), &["tokenizer_config.json", "\"default\""]);
}

#[test]
fn a_runaway_template_is_an_error() {
    let endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}";
    assert_error(render(endless), &["too long"]);
    assert_error(render("{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}"), &["16 MiB"]);
    assert_error(render("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}"), &["recursion"]);
    assert_error(render("{% set own = namespace() %}{% set own.me = own %}{{ own | tojson }}"), &["nested"]);
}

#[test]
fn a_template_too_large_for_the_compiler_is_refused() {
    let chain = |links| render(&format!("{{{{ 1{} }}}}", " | abs".repeat(links)));
    let branches =
        |count| render(&format!("{{% if x %}}{}{{% else %}}1{{% endif %}}", "{% elif x %}".repeat(count)));
    assert_eq!([chain(250).unwrap(), branches(400).unwrap()], ["1", "1"]);
    assert_error(chain(9999), &["250 operators"]);
    assert_error(branches(9999), &["400 `elif`"]);
    assert_error(render(&"{{ x }}".repeat(99_999)), &["200000 words"]);
}

#[test]
fn a_long_conversation_is_no_runaway() {
    let turn = [Message::user("a".repeat(4000)), Message::assistant("b")];
    let messages: Vec<Message> = turn.iter().cycle().take(10_000).cloned().collect();
    let rendered = Model::folder().template(Some("chatml")).render(&messages).unwrap();
    assert_eq!(rendered.matches("<|im_end|>").count(), messages.len());
    // All its copies together are 150 MB, but few are in use at once.
    let gathering = "{% set all = namespace(text='') %}\
        {% for message in messages %}{% set all.text = all.text + message.content %}{% endfor %}{{ all.text }}";
    let template = Model::folder().with("chat_template.jinja", gathering).template(None);
    assert_eq!(template.render(&messages[..400]).unwrap().len(), 200 * 4001);
}
