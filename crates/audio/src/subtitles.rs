//! SubRip and WebVTT cues, in which text cannot turn into markup or another cue.

use crate::Segment;

pub const VTT_HEADER: &str = "WEBVTT\n\n";

/// A cue for the segment, or for each of its words. `count` is the number of cues so far.
pub fn srt(segment: &Segment, count: &mut usize) -> String {
    let whole = segment.words.is_empty().then_some((segment.start, segment.end, &segment.text));
    let words = segment.words.iter().map(|word| (word.start, word.end, &word.text));
    let cue = |(start, end, text): (f64, f64, &String)| {
        *count += 1;
        // SubRip has no escapes. A word joiner, which is not shown, breaks up what players would obey.
        let text = ["<", "{", "\\", "&", "--"]
            .iter()
            .fold(one_line(text), |text, sign| text.replace(sign, &format!("{sign}\u{2060}")));
        format!("{count}\n{} --> {}\n{}\n\n", clock(start, ','), clock(end, ','), text.trim())
    };
    whole.into_iter().chain(words).map(cue).collect()
}

/// A cue for the segment, with a timestamp inside it for each word.
pub fn vtt(segment: &Segment) -> String {
    let escaped = |text: &str| one_line(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut text = if segment.words.is_empty() { escaped(&segment.text) } else { String::new() };
    let mut latest = segment.start;
    for word in &segment.words {
        // The format wants each later than the last, and within the cue.
        if latest < word.start && word.start < segment.end {
            latest = word.start;
            text += &format!("<{}>", clock(word.start, '.'));
        }
        text += &escaped(&word.text);
    }
    format!("{} --> {}\n{}\n\n", clock(segment.start, '.'), clock(segment.end, '.'), text.trim())
}

/// Line ends and a terminal's commands become spaces.
pub fn one_line(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}'), " ")
}

fn clock(seconds: f64, point: char) -> String {
    let millis = (seconds * 1000.0).round() as u64;
    let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60);
    format!("{hours:02}:{minutes:02}:{seconds:02}{point}{:03}", millis % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Word;

    #[test]
    fn text_stays_text() {
        let text = " <b>A & B</b> {\\an8}\n\n2\n00:00 --> 00:01".into();
        let segment = Segment { start: 59.9996, end: 3661.5, text, ..Segment::default() };
        assert_eq!(
            vtt(&segment),
            "00:01:00.000 --> 01:01:01.500\n&lt;b&gt;A &amp; B&lt;/b&gt; {\\an8}  2 00:00 --&gt; 00:01\n\n"
        );
        assert_eq!(
            srt(&segment, &mut 6).replace('\u{2060}', "·"),
            "7\n00:01:00,000 --> 01:01:01,500\n<·b>A &· B<·/b> {·\\·an8}  2 00:00 --·> 00:01\n\n"
        );
    }

    #[test]
    fn words_get_their_own_times() {
        let word = |start, end, text: &str| Word { start, end, text: text.into() };
        let words = vec![word(1.0, 1.5, " Good"), word(1.5, 2.0, " day.")];
        let segment = Segment { start: 1.0, end: 2.0, words, ..Segment::default() };
        assert_eq!(vtt(&segment), "00:00:01.000 --> 00:00:02.000\nGood<00:00:01.500> day.\n\n");
        assert!(srt(&segment, &mut 0).ends_with("Good\n\n2\n00:00:01,500 --> 00:00:02,000\nday.\n\n"));
    }
}
