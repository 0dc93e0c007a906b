// The page. With several runs, the address's fragment chooses between the comparison and each run's own view.

const page = JSON.parse(document.getElementById("data").textContent);
const runs = page.runs.map((run, index) => ({ ...run, index }));
const views = new Map(); // kept, so that each remembers its controls

function showView() {
  const run = runs.length === 1 ? runs[0] : runs[Number(location.hash.slice(1)) - 1];
  const tab = (own, ...content) =>
    html("a", { href: `#${own ? own.index + 1 : 0}`, ...(own === run && { "aria-current": "page" }) }, content);
  const tabs = html("div", { class: "tabs" }, tab(undefined, "Comparison"), runs.map((each) => tab(each, swatch(each.index), each.name)));
  if (!views.has(run)) views.set(run, run ? runView(run, page.made) : comparisonView(runs, page.made));
  document.title = `${run?.name ?? "Comparison"} · hybrid-grpo`;
  document.querySelector("main").replaceChildren(...[runs.length > 1 && tabs, ...views.get(run)].filter(Boolean));
}

addEventListener("hashchange", showView);
showView();
