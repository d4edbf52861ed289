//! Keeps the guide equal to the example code that other tests run.

#[test]
fn the_shutdown_recipe_is_the_graceful_shutdown_example() {
    let example = include_str!("../examples/graceful_shutdown.rs");
    let expected_code = example.lines().skip_while(|line| !line.starts_with("use "));

    let (_, section) = include_str!("../docs/guide.md").split_once("### A server").unwrap();
    let code_block = section.split("```").nth(1).unwrap();
    let guide_code = code_block.lines().skip(1);

    assert_eq!(guide_code.collect::<Vec<_>>(), expected_code.collect::<Vec<_>>());
}
