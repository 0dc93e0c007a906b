// One run's view, from top to bottom.

const lastStep = (run) => run.ends.step.at(-1) ?? 0;
const isEvaluation = (key) => key.startsWith("eval_");
const progressOf = (run) => (run.steps === null ? figure(lastStep(run)) : `${figure(lastStep(run))} of ${figure(run.steps)}`);
const branchOf = ({ branch }) => branch && `branched from ${branch.parent} after step ${figure(branch.step)}`;
const withFlags = (text) => text.split(/(--[a-z]\w*)/).map((piece, index) => (index % 2 ? html("code", {}, piece) : piece));

function statusOf(run) {
  return run.steps !== null && lastStep(run) >= run.steps ? tag("finished", "good") : tag("running or stopped", "warn");
}

function stepRange(runs) {
  const first = Math.min(...runs.map((run) => run.ends.step[0] ?? Infinity));
  return [first <= 1 && runs.some((run) => lastStep(run) > 30) ? 0 : first, Math.max(...runs.map(lastStep), first + 1)];
}

function runCharts(run) {
  const marks = [...run.resumes.map((step) => [step, "resume"]), ...(run.branch ? [[run.branch.step, "branch"]] : [])];
  function chart({ title, series }) {
    const evaluated = series.find(({ key }) => key === "eval_reward");
    const filled = ({ key, ...rest }) => {
      const evaluation = isEvaluation(key);
      return { ...rest, points: run.metrics[key], evaluation, dashed: evaluation, branch: run.branch };
    };
    return { title, marks, series: series.map(filled), best: evaluated && run.best && [{ ...run.best, colour: evaluated.colour }] };
  }
  const chartOf = (key) => chart({ title: key, series: [{ key, label: "last", colour: 0 }] });
  return { usual: run.charts.map(chart), range: stepRange([run]), keys: Object.keys(run.metrics).sort(), chartOf };
}

function runView(run, made) {
  const tile = (label, value) => value && html("div", { class: "card tile" }, html("span", {}, label), html("b", {}, value));
  const course = (key) => run.ends[key].map(figure).join(" → ");
  const [time, peak] = [timeChart(run), run.ends["memory/peak_gib"].at(-1)];
  return [
    html(
      "header",
      {},
      html("h1", {}, run.name, statusOf(run)),
      aside([run.settings.model, branchOf(run), `hybrid-grpo report of ${made}`].filter(Boolean).join(" · ")),
    ),
    html(
      "div",
      { class: "tiles" },
      tile("Step", progressOf(run)),
      tile("Reward, first to last", course("reward")),
      tile("Evaluation, first to last", course("eval_reward")),
      run.best && tile(`Best checkpoint: ${figure(run.best.reward)}`, run.best.name),
      tile("Seconds a step", time && figure(time.perStep)),
      tile("Peak memory of a rank", peak !== undefined && `${figure(peak)} GiB`),
      tile("Warnings", String(run.warningCount)),
    ),
    run.warnings.length > 0 &&
      section(
        "Warnings",
        run.warnings.map(({ step, text }) =>
          html("p", { class: "warning" }, html("b", {}, `Step ${step}`), html("span", {}, withFlags(text.replace(/^Warning: /, "")))),
        ),
      ),
    section(
      "Curves",
      chartGrid(() => runCharts(run), 0).nodes,
      run.best && aside("A ring marks the best checkpoint."),
      run.branch && aside(`The paler curves, up to the upright line, are the history of ${run.branch.parent}.`),
      run.resumes.length > 0 && aside(`A dashed upright line marks a resume, after step ${run.resumes.join(", ")}.`),
    ),
    time && section("Where the time went", time.node),
    section("Groups", run.groups.length ? groupBrowser(run.groups) : aside("No completions are logged. Train with --log_completions true to browse them here.")),
    run.notes.length > 0 && section("Left out of this page", run.notes.map(aside)),
    html(
      "details",
      { class: "card" },
      html("summary", {}, "Settings"),
      html("dl", {}, Object.entries(run.settings).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)))),
    ),
  ];
}
