//! Chooses the scales and codes of a block with sub-scales.
//!
//! Each span of the block first gets the line `scale * level + offset` that fits it best. Those lines set
//! the block's scale and minimum, and each span then takes the nearby whole sub-scales that lose least.

use std::array::from_fn;
use std::ops::RangeInclusive;

use half::f16;

use super::quantize::{extreme, inverse};
use super::{Group, Scheme};

const BLOCK: usize = 8 * Group::LEN;
/// Separate sums, so that the compiler may use vector instructions.
const LANES: usize = 4;
/// Adding and subtracting this rounds a small float, with no library call.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// The largest sub-scale beside a minimum, and the one of the greatest magnitude without.
const TOP_SUB: f32 = 63.0;
const TOP_SIGNED_SUB: f32 = -128.0;

/// For Q4_K, Q5_K and Q6_K, in which a sub-scale covers `SPAN` weights.
pub(super) fn fit<const SPAN: usize>(scheme: Scheme, values: &[f32; BLOCK]) -> [Group; 8] {
    // The search works at unit size, where no square overflows or vanishes.
    let unit = extreme(values).abs().max(f32::MIN_POSITIVE);
    let values = values.map(|value| value / unit);
    let spans: Vec<_> = values.as_chunks::<SPAN>().0.iter().map(|values| Span::new(scheme, values)).collect();
    let lines: Vec<_> = spans.iter().map(Span::best_line).collect();

    let widest = |of: fn(&Line) -> f32| extreme(&lines.iter().map(of).collect::<Vec<_>>()) * unit;
    let top = if scheme.has_minimum { TOP_SUB } else { TOP_SIGNED_SUB };
    let scale = f16::from_f32(widest(|line| line.scale) / top);
    let min = f16::from_f32(widest(|line| -line.offset) / top);
    let steps = Line { scale: scale.to_f32() / unit, offset: -min.to_f32() / unit };

    let mut groups = [Group { scale, min, ..Group::default() }; 8];
    for (index, (span, line)) in spans.iter().zip(lines).enumerate() {
        let (group, at) = (&mut groups[index * SPAN / Group::LEN], index * SPAN % Group::LEN);
        let subs = span.best_multiples(line, steps);
        let codes = span.levels(steps.times(subs)).map(|level| (level + f32::from(scheme.zero)) as u8);
        group.codes[at..at + SPAN].copy_from_slice(&codes);
        if scheme.has_minimum {
            group.sub = subs.map(|sub| sub as u8);
        } else {
            group.sub[at / SPAN] = subs[0] as u8;
        }
    }
    groups
}

#[derive(Clone, Copy, Default)]
struct Line {
    scale: f32,
    offset: f32,
}

impl Line {
    fn times(self, [sub_scale, sub_minimum]: [i32; 2]) -> Self {
        Self { scale: self.scale * sub_scale as f32, offset: self.offset * sub_minimum as f32 }
    }
}

/// Sums over a span, weighted by importance.
struct Moments {
    levels: f32,
    squared_levels: f32,
    levels_by_values: f32,
}

struct Span<'a, const N: usize> {
    values: &'a [f32; N],
    /// What the square of each value's error counts for. A model depends more on its large weights.
    importance: [f32; N],
    total_importance: f32,
    weighted_values: f32,
    has_minimum: bool,
    /// A level is a code less the code of zero.
    lowest: f32,
    highest: f32,
}

impl<'a, const N: usize> Span<'a, N> {
    fn new(scheme: Scheme, values: &'a [f32; N]) -> Self {
        let typical = (sum::<N>(|i| values[i] * values[i]) / N as f32).sqrt();
        let importance = values.map(|value| typical + value.abs());
        let lowest = -f32::from(scheme.zero);
        Self {
            values,
            importance,
            total_importance: sum::<N>(|i| importance[i]),
            weighted_values: sum::<N>(|i| importance[i] * values[i]),
            has_minimum: scheme.has_minimum,
            lowest,
            highest: lowest + ((1 << scheme.bits) - 1) as f32,
        }
    }

    /// Spreads the values over a little more or less than all levels, and fits a line to each rounding.
    fn best_line(&self) -> Line {
        // A block's minimum can only be subtracted.
        let bottom = self.values.iter().copied().fold(0.0, f32::min);
        let (reach, levels, offset) = if self.has_minimum {
            (self.values.iter().copied().fold(bottom, f32::max) - bottom, self.highest, bottom)
        } else {
            (extreme(self.values), self.lowest, 0.0)
        };
        let fitted = (-10..=10).map(|tenths| {
            let moments = self.moments(Line { scale: reach / (levels + tenths as f32 / 10.0), offset });
            let line = self.least_squares(&moments);
            (line, self.loss(line, &moments))
        });
        least(fitted)
    }

    /// The sub-scale and sub-minimum that make the best of `steps`, from among those near `line`.
    fn best_multiples(&self, line: Line, steps: Line) -> [i32; 2] {
        let near = |wanted: f32, step: f32, range: RangeInclusive<i32>| {
            let nearest = ((wanted * inverse(step)).round() as i32).clamp(*range.start(), *range.end());
            (nearest - 1..=nearest + 1).filter(move |sub| range.contains(sub))
        };
        let (scales, minimums) = if self.has_minimum { (0..=63, 0..=63) } else { (-128..=127, 0..=0) };
        let minimums = near(line.offset, steps.offset, minimums);
        let pairs = near(line.scale, steps.scale, scales)
            .flat_map(|scale| minimums.clone().map(move |min| [scale, min]));
        least(pairs.map(|subs| (subs, self.loss(steps.times(subs), &self.moments(steps.times(subs))))))
    }

    /// The level of `line` that is nearest to each value.
    #[inline(always)]
    fn levels(&self, line: Line) -> [f32; N] {
        let inverse = inverse(line.scale);
        self.values.map(|value| {
            ((value - line.offset) * inverse).clamp(self.lowest, self.highest) + ROUNDER - ROUNDER
        })
    }

    fn moments(&self, line: Line) -> Moments {
        let levels = self.levels(line);
        let weighted: [f32; N] = from_fn(|i| self.importance[i] * levels[i]);
        Moments {
            levels: sum::<N>(|i| weighted[i]),
            squared_levels: sum::<N>(|i| weighted[i] * levels[i]),
            levels_by_values: sum::<N>(|i| weighted[i] * self.values[i]),
        }
    }

    fn least_squares(&self, &Moments { levels, squared_levels, levels_by_values }: &Moments) -> Line {
        let through_zero = Line { scale: levels_by_values * inverse(squared_levels), offset: 0.0 };
        if !self.has_minimum {
            return through_zero;
        }
        let spread = self.total_importance * squared_levels - levels * levels;
        let scale =
            (self.total_importance * levels_by_values - levels * self.weighted_values) * inverse(spread);
        let offset = (self.weighted_values - scale * levels) * inverse(self.total_importance);
        if offset < 0.0 && scale >= 0.0 { Line { scale, offset } } else { through_zero }
    }

    /// The weighted squared error, less a part that is the same for every line.
    fn loss(&self, Line { scale, offset }: Line, moments: &Moments) -> f32 {
        scale * (scale * moments.squared_levels + 2.0 * (offset * moments.levels - moments.levels_by_values))
            + offset * (offset * self.total_importance - 2.0 * self.weighted_values)
    }
}

fn least<T: Default>(losses: impl Iterator<Item = (T, f32)>) -> T {
    losses.fold((T::default(), f32::INFINITY), |best, next| if next.1 < best.1 { next } else { best }).0
}

#[inline(always)]
fn sum<const N: usize>(term: impl Fn(usize) -> f32) -> f32 {
    let mut sums = [0.0; LANES];
    for start in (0..N).step_by(LANES) {
        sums = from_fn(|lane| sums[lane] + term(start + lane));
    }
    sums.iter().sum()
}
