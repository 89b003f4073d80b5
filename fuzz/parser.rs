//! Feeds the parser that `$PINFOLD_FUZZ` names.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let wanted = std::env::var("PINFOLD_FUZZ").expect("PINFOLD_FUZZ is set");
    pinfold::fuzzing::TARGETS.iter().find(|(name, _)| *name == wanted).expect("there is such a parser").1(bytes)
});
