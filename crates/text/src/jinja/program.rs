//! A template as MiniJinja's instructions, with a detour through the budget at each that allocates.
//!
//! MiniJinja limits steps but not memory, and its operators cannot be replaced in any other way.

use std::collections::BTreeMap;

use minijinja::machinery::{
    self, CodeGenerator, Instruction, Instructions, Token, Vm, WhitespaceConfig, make_string_output,
};
use minijinja::{AutoEscape, Environment, Value};

use super::Result;

const NAME: &str = "template";
const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };
/// Each takes some hundred bytes once it is compiled. Published templates have a few thousand.
const MAX_TOKENS: usize = 200_000;
/// The compiler recurses at each, and must fit a spawned thread's stack. Published ones have a third or less.
const MAX_OPERATORS_IN_A_TAG: usize = 250;
const MAX_ELIFS: usize = 400;
/// What MiniJinja keeps until the end, each time that a macro is defined.
const BYTES_PER_MACRO: usize = 256;

pub struct Program<'source> {
    main: Instructions<'source>,
    blocks: BTreeMap<&'source str, Instructions<'source>>,
}

/// Python's Jinja reads any line ending as `\n`. `{% generation %}` marks text for training, and to
/// rendering is a mere scope, as `{% with %}` is. A filter before `*` keeps the compiler from working out
/// a huge constant.
pub fn translate(source: &str) -> Result<String> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut text, mut copied, mut previous) = (String::new(), 0, Token::BlockEnd);
    // The parser reports a bad token, and with its line.
    let tokens = machinery::tokenize(&source, false, Default::default(), WHITESPACE).map_while(Result::ok);
    let mut size = Size::default();
    for (token, span) in tokens {
        size.count(&token)?;
        let replacement = match (&previous, &token) {
            (Token::BlockStart, Token::Ident("generation")) => Some("with"),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith"),
            (Token::ParenOpen | Token::Comma, _) => None,
            (_, Token::Mul) => Some("| admit *"),
            _ => None,
        };
        if let Some(replacement) = replacement {
            text.extend([&source[copied..span.start_offset as usize], replacement]);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    Ok(text + &source[copied..])
}

#[derive(Default)]
struct Size {
    tokens: usize,
    operators: usize,
    elifs: usize,
}

impl Size {
    fn count(&mut self, token: &Token) -> Result<()> {
        use Token::*;
        self.tokens += 1;
        match token {
            BlockStart | VariableStart => self.operators = 0,
            Ident("elif") => self.elifs += 1,
            Plus
            | Minus
            | Mul
            | Div
            | FloorDiv
            | Pow
            | Mod
            | Tilde
            | Pipe
            | Dot
            | BracketOpen
            | ParenOpen
            | Ident("and" | "or" | "not" | "is" | "if") => self.operators += 1,
            _ => {}
        }
        let limits = [
            (self.tokens, MAX_TOKENS, "words and signs"),
            (self.operators, MAX_OPERATORS_IN_A_TAG, "operators in one tag"),
            (self.elifs, MAX_ELIFS, "`elif` tags"),
        ];
        match limits.into_iter().find(|(count, most, _)| count > most) {
            Some((_, most, what)) => Err(super::invalid(format!("it has more than {most} {what}"))),
            None => Ok(()),
        }
    }
}

impl<'source> Program<'source> {
    pub fn compile(translated: &'source str) -> Result<Self> {
        let mut generator = CodeGenerator::new(NAME, translated);
        generator.compile_stmt(&machinery::parse(translated, NAME, Default::default(), WHITESPACE)?);
        let (mut main, mut blocks) = generator.finish();
        blocks.values_mut().chain([&mut main]).for_each(add_detours);
        Ok(Self { main, blocks })
    }

    pub fn run(&self, environment: &'source Environment<'source>, variables: Value) -> Result<String> {
        let mut text = String::new();
        let Self { main, blocks } = self;
        Vm::new(environment).eval(
            main,
            variables,
            blocks,
            &mut make_string_output(&mut text),
            AutoEscape::None,
        )?;
        Ok(text)
    }
}

/// Detours go after the end, so that no jump's target moves.
fn add_detours(code: &mut Instructions) {
    let end = code.add(Instruction::Jump(u32::MAX));
    for place in 0..end {
        let replacement = match code.get(place).and_then(detour).as_deref() {
            None => continue,
            Some([only]) => only.clone(),
            Some(steps) => {
                let (start, line) = (code.len() as u32, code.get_line(place).unwrap_or(0) as u16);
                for step in steps.iter().cloned().chain([Instruction::Jump(place + 1)]) {
                    code.add_with_line(step, line);
                }
                Instruction::Jump(start)
            }
        };
        *code.get_mut(place).expect("it is before the end") = replacement;
    }
}

/// What runs in an instruction's place. The filters are in `operators`.
fn detour<'source>(instruction: &Instruction<'source>) -> Option<Vec<Instruction<'source>>> {
    use Instruction::*;
    let filter = |name, arguments: u16| ApplyFilter(name, Some(arguments), u8::MAX);
    let (own, admit) = (instruction.clone(), filter("admit", 1));
    Some(match instruction {
        Add | Slice | BuildList(_) | BuildMap(_) | EndCapture => vec![own, admit],
        CallFunction(..) | CallMethod(..) | CallObject(_) => vec![own, admit],
        Mul => vec![filter("factors", 2), UnpackList(2), own, admit],
        SetAttr(_) => vec![Swap, filter("admit_inner", 1), Swap, own],
        UnpackLists(count) => vec![filter("chain", *count as u16), UnpackLists(1)],
        EmitRaw(text) => vec![LoadConst(text.len().into()), filter("spend", 1), DiscardTop, own],
        BuildMacro(..) => vec![LoadConst(BYTES_PER_MACRO.into()), filter("spend", 1), DiscardTop, own],
        StringConcat => vec![filter("~", 2)],
        In => vec![filter("in", 2)],
        Eq => vec![filter("==", 2)],
        Ne => vec![filter("==", 2), Not],
        _ => return None,
    })
}
