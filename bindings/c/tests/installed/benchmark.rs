//! The benchmark in `benches`, at a size that only checks its results.

use crate::prefix::{compile, pkg_config, source, testkit};
use crate::run::Run;

#[test]
fn the_benchmark_checks_its_results_and_prints_each_row() {
    let files = std::fs::read_dir(source("benches")).unwrap().map(|it| it.unwrap().path());
    let sources = Vec::from_iter(files.filter(|it| it.extension().is_some_and(|it| it == "c")));
    let flags = [pkg_config(&["--cflags", "--libs", "cic"]), vec!["-ldl".into()]].concat();
    let program = compile("cc", "calls", sources.iter().chain(&testkit()), &flags);

    let table = Run::new(&program).arg("10").arg("1").quietly();

    let text = String::from_iter(sources.iter().map(|it| std::fs::read_to_string(it).unwrap()));
    let rows = text.matches("EACH(\"").count() + text.matches("TIME(\"").count();
    assert_eq!(table.lines().filter(|line| line.starts_with("| ")).count(), 1 + rows, "{table}");
    for wrong in ["0", "ten", "1000000"] {
        assert_eq!(Run::new(&program).arg(wrong).finish().status.code(), Some(2));
    }
}
