// The page, from top to bottom.

const run = JSON.parse(document.getElementById("run").textContent);
const last = run.ends.step.at(-1) ?? 0;
const range = [run.ends.step[0] ?? 0, Math.max(last, (run.ends.step[0] ?? 0) + 1)];
const time = run.times[0]?.points.length ? timeChart(run.times, run.resumes) : null;

const section = (title, ...content) => html("section", {}, html("h2", {}, title), content);
const aside = (text) => html("p", { class: "muted" }, text);
const tile = (label, value) => value && html("div", { class: "card tile" }, html("span", {}, label), html("b", {}, value));
const withFlags = (text) => text.split(/(--[a-z]\w*)/).map((piece, index) => (index % 2 ? html("code", {}, piece) : piece));
const course = (key) => run.ends[key].map(figure).join(" → ");
const finished = run.steps !== null && last >= run.steps;

document.title = `${run.name} · hybrid-grpo`;
const sections = [
  html(
    "header",
    {},
    html("h1", {}, run.name, tag(finished ? "finished" : "running or stopped", finished ? "good" : "warn")),
    aside([run.settings.model, `hybrid-grpo report of ${run.made}`].filter(Boolean).join(" · ")),
  ),
  html(
    "div",
    { class: "tiles" },
    tile("Step", run.steps === null ? figure(last) : `${figure(last)} of ${figure(run.steps)}`),
    tile("Reward, first to last", course("reward")),
    tile("Evaluation, first to last", course("eval_reward")),
    tile("Seconds a step", time && figure(time.perStep)),
    tile("Peak memory of a rank", run.ends["memory/peak_gib"].length ? `${figure(run.ends["memory/peak_gib"].at(-1))} GiB` : ""),
    tile("Warnings", String(run.warnings.length)),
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
    run.charts.length ? html("div", { class: "charts" }, run.charts.map((chart) => curveChart(chart, range, run.resumes))) : aside("No step is logged yet."),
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
document.querySelector("main").replaceChildren(...sections.filter(Boolean));
