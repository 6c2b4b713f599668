//! No text makes a parser panic.

use gpulease_core::{DeviceSelector, LeaseId, Memory, Mib, SimulatedCards, parse_duration};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[path = "../../../tests/fuzz/targets.rs"]
mod targets;

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_fuzz_targets_hold_near_their_seeds(
        seed in prop::sample::select(include_str!("../../../tests/fuzz/seeds").lines().collect::<Vec<_>>()),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, "[0-9]{1,22}|[-.:\"e ]|.?"), 0..3),
    ) {
        let mut bytes = seed.as_bytes().to_vec();
        for (at, cut, with) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..(at + cut).min(bytes.len()), with.bytes());
        }
        targets::all(&bytes);
    }

    #[test]
    fn any_text_is_a_value_in_range_or_a_printable_error(text in "[0-9]{0,45}[-.,:x% \x1bé]{0,2}[0-9:]{0,6}[GMTghms%é]{0,2}|.{0,12}") {
        if let Ok(Memory::Mib(size)) = text.parse() {
            prop_assert!(Mib::ZERO < size && size <= Mib::MAX);
        }
        let errors = [
            text.parse::<Memory>().err(),
            text.parse::<DeviceSelector>().err(),
            text.parse::<LeaseId>().err(),
            text.parse::<SimulatedCards>().err(),
            parse_duration(&text).err(),
        ];
        for error in errors.into_iter().flatten() {
            prop_assert!(!error.hint.is_empty() && !(error.cause + &error.hint).contains(char::is_control));
        }
    }
}
