//! Clients with keys of their own.

use super::*;

#[test]
fn prompts_are_shared_only_within_one_key_and_one_salt() {
    let mut server = server_with("", &["a", "b"]);
    assert_eq!(post_as("c", &format!("{}completions", server.url), &"").0, 401);
    let mut scopes = Vec::new();
    for (key, fields) in [
        ("a", json!({})),
        ("b", json!({})),
        ("a", json!({"cache_salt": "x"})),
        ("b", json!({"cache_salt": "x"})),
        ("a", json!({"cache_salt": "y"})),
        ("a", json!({"extra_key": "x"})),
    ] {
        server.key = key;
        let [chat, completion, message] = ["chat/completions", "completions", "messages"]
            .map(|route| server.job(route, &with(fields.clone())).scope);
        assert!(chat == completion && chat == message && !scopes.contains(&chat), "{key} {fields}");
        scopes.push(chat);
    }
    let [first, second] =
        [0; 2].map(|_| server.job("completions", &with(json!({"cache_prompt": false}))).scope);
    assert!(first != second && !scopes.contains(&first));
}
