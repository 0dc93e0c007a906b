// Several runs side by side: their results, the settings that differ, and one chart per metric.

// The usual charts, in order: a key's pattern, and its title. A pattern with a group needs two matches to be shown.
const COMPARED = [
  [/^reward$/, "Reward"],
  [/^eval_reward$/, "Evaluation's reward"],
  [/^eval_pass@1$/, "Evaluation's pass@1"],
  [/^kl$/, "KL from the reference"],
  [/^entropy$/, "Entropy"],
  [/^grad_norm$/, "Gradient norm"],
  [/^completions\/mean_length$/, "Completion length, tokens"],
  [/^completions\/clipped_ratio$/, "Truncated completions, fraction"],
  [/^frac_reward_zero_std$/, "Zero-variance groups, fraction"],
  [/^rollout\/logprob_gap$/, "Sampler's gap to the trainer"],
  [/^learning_rate$/, "Learning rate"],
  [/^time\/step$/, "Seconds a step"],
  [/^rewards\/(.+)\/mean$/, "Reward: $1"],
  [/^data_source\/(.+)\/reward$/, "Reward on $1"],
  [/^eval_data_source\/(.+)\/reward$/, "Evaluation's reward on $1"],
];
const NEVER_COMPARED = ["output_dir", "run_name", "resume_from_checkpoint"];

function comparisonCharts(runs) {
  // A branch repeats its parent's history only if the parent's own curve isn't there.
  function seriesOf(run, key) {
    const parent = runs.find((other) => other.index === run.branch?.index);
    const all = Object.hasOwn(run.metrics, key) ? run.metrics[key] : [];
    const points = parent ? all.slice(Math.max(all.findLastIndex(([step]) => step <= run.branch.step), 0)) : all;
    return { label: run.name, colour: run.index, points, evaluation: isEvaluation(key), branch: run.branch };
  }
  const chart = (key, title) => ({
    title,
    isExact: key === "learning_rate",
    series: runs.map((run) => seriesOf(run, key)).filter(({ points }) => points.length),
    best: key === "eval_reward" ? runs.filter((run) => run.best).map((run) => ({ ...run.best, colour: run.index })) : [],
  });
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))].sort();
  const usual = COMPARED.flatMap(([pattern, title]) => {
    const found = keys.filter((key) => pattern.test(key));
    return found.length > title.includes("$1") ? found.slice(0, 12).map((key) => chart(key, key.replace(pattern, title))) : [];
  });
  return { usual, range: stepRange(runs), keys, chartOf: (key) => chart(key, key) };
}

const table = (kind, head, rows) =>
  html(
    "div",
    { class: "card scrolls" },
    html("table", { class: kind }, html("thead", {}, html("tr", {}, head.map((cell) => html("th", {}, cell)))), html("tbody", {}, rows)),
  );

// `boxes` has each run's checkbox.
function resultsTable(runs, boxes) {
  // Each column has a heading, a run's value, and a function that picks the best value.
  const columns = [
    ["Recent reward", (run) => run.recentReward, Math.max],
    ["Last evaluation", (run) => run.ends.eval_reward.at(-1), Math.max],
    ["Best checkpoint", (run) => run.best?.reward, Math.max, (run) => run.best?.name],
    ["Seconds a step", (run) => timeChart(run)?.perStep, Math.min],
  ]
    .map(([title, read, pick, remark]) => {
      const values = runs.map((run) => read(run) ?? null);
      const known = values.filter((value) => value !== null);
      return { title, values, remark, isKnown: known.length > 0, top: new Set(known).size > 1 ? pick(...known) : undefined };
    })
    .filter((column) => column.isKnown);
  const rows = runs.map((run) =>
    html(
      "tr",
      {},
      html(
        "th",
        {},
        html("label", { class: colourOf(run.index) }, boxes[run.index]),
        html("a", { href: `#${run.index + 1}` }, run.name),
        run.branch && html("small", {}, branchOf(run)),
      ),
      html("td", {}, statusOf(run)),
      html("td", {}, progressOf(run)),
      columns.map(({ values, top, remark }) =>
        html("td", {}, html("span", { class: values[run.index] === top ? "top" : "" }, figure(values[run.index])), html("small", {}, remark?.(run))),
      ),
      html("td", {}, run.warningCount ? tag(run.warningCount, "warn") : "0"),
    ),
  );
  return table("results", ["Run", "State", "Step", ...columns.map((column) => column.title), "Warnings"], rows);
}

function differences(runs) {
  if (runs.length < 2) return aside("Tick two runs or more to compare their settings.");
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].filter((name) => !NEVER_COMPARED.includes(name));
  const valuesOf = (name) => runs.map((run) => (Object.hasOwn(run.settings, name) ? run.settings[name] : null));
  const differing = names.filter((name) => new Set(valuesOf(name)).size > 1);
  // A setting that only a newer version records comes last.
  differing.sort((one, other) => valuesOf(one).includes(null) - valuesOf(other).includes(null));
  const cell = (value, _, [first]) =>
    html("td", {}, html("span", { class: value === null ? "muted" : value === first ? "" : "changed" }, value ?? "not recorded"));
  const rows = differing.map((name) => html("tr", {}, html("th", {}, name), valuesOf(name).map(cell)));
  if (!rows.length) return aside(`All ${names.length} settings are the same.`);
  return html(
    "div",
    {},
    table("differences", ["Setting", ...runs.map((run) => [swatch(run.index), run.name])], rows),
    aside(`Marked values differ from ${runs[0].name}. The other ${names.length - rows.length} settings are the same.`),
  );
}

function comparisonView(runs, made) {
  const boxes = runs.map((run) => html("input", { type: "checkbox", checked: "", "aria-label": `Show ${run.name}` }));
  const ticked = () => runs.filter((run) => boxes[run.index].checked);
  const isLong = runs.some((run) => run.metrics.reward?.length > 50);
  const charts = chartGrid(() => comparisonCharts(ticked()), isLong ? 0.6 : 0);
  const [results, settings] = [resultsTable(runs, boxes), html("div", {}, differences(runs))];
  results.addEventListener("input", () => {
    settings.replaceChildren(differences(ticked()));
    charts.draw();
  });
  const rewards = new Set(runs.map(({ settings }) => JSON.stringify([settings.reward_funcs, settings.reward_weights, settings.reward_model])));
  return [
    html("header", {}, html("h1", {}, `${runs.length} runs compared`), aside(`hybrid-grpo report of ${made}`)),
    results,
    rewards.size > 1 && html("p", { class: "warning" }, "These runs have different reward functions or weights, so their total rewards may not be comparable."),
    section("Settings that differ", settings),
    section("Curves", charts.nodes, aside("A band shows the range of the raw values, so smoothing hides no spike. A ring marks a run's best checkpoint.")),
  ];
}
