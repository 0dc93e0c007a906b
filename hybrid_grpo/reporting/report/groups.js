// The browser of groups: a list that can be narrowed, and the completions of the one that is chosen.

const rewardsOf = (group) => group.completions.map((each) => each.reward).filter((value) => value !== null);
const isFlat = (group) => new Set(rewardsOf(group)).size <= 1;
const textsOf = (group) => [
  group.where,
  group.prompt,
  group.gold ?? "",
  ...group.completions.flatMap((each) => [...each.parts.map((part) => part.text), ...each.outputs.map(([, text]) => text)]),
];

const FILTERS = {
  "All groups": () => true,
  "Rewards differ": (group) => !isFlat(group),
  "Flat groups": isFlat,
  "With a truncated completion": (group) => group.completions.some((each) => each.truncated),
  Evaluations: (group) => group.evaluation,
};

const signOf = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");
const labelled = (kind, label, text) => html("div", { class: kind }, html("span", {}, label), html("samp", {}, text));

function completionView({ parts, reward, advantage, rewards, outputs, truncated, tokens, masked }) {
  const named = Object.entries(rewards);
  return html(
    "article",
    { class: `completion ${signOf(advantage)}` },
    html(
      "header",
      {},
      tag(`reward ${figure(reward)}`, "strong"),
      advantage !== null && tag(`advantage ${advantage > 0 ? "+" : ""}${figure(advantage)}`, signOf(advantage)),
      named.length > 1 && named.map(([name, value]) => tag(`${name} ${figure(value)}`)),
      truncated && tag("truncated", "warn"),
      tokens !== null && html("span", { class: "muted" }, `${tokens} tokens${masked ? `, ${masked} with no loss` : ""}`),
    ),
    parts.map(({ role, text, masked }) => [
      role && html("div", { class: "role" }, masked ? `${role} · no loss` : role),
      html("pre", { class: masked ? "masked" : "" }, text),
    ]),
    outputs.map(([label, text]) => labelled("output", label, text)),
  );
}

function groupView(group) {
  const ranked = [...group.completions].sort((one, other) => (other.reward ?? -1e308) - (one.reward ?? -1e308));
  return [
    html("h3", {}, `${group.evaluation ? "Evaluation after step" : "Step"} ${group.step} `, html("span", { class: "muted" }, group.where)),
    html("pre", { class: "prompt" }, group.prompt),
    group.gold === null ? "" : labelled("gold", "Gold answer", group.gold),
    ...ranked.map(completionView),
  ];
}

function groupBrowser(groups) {
  const choice = (label, names) => html("select", { "aria-label": label }, names.map((name) => html("option", {}, name)));
  const steps = [...new Set(groups.map((group) => group.step))];
  const step = choice("Step", ["All steps", ...steps.map((each) => `Step ${each}`)]);
  const filter = choice("Kind of group", Object.keys(FILTERS));
  const search = html("input", { type: "search", placeholder: "Search prompts and completions", "aria-label": "Search" });
  const count = html("span", { class: "muted" });
  const [list, detail] = [html("nav", {}), html("div", { class: "detail" })];

  function entry(group) {
    const button = html(
      "button",
      { type: "button" },
      html("span", {}, `${group.evaluation ? "Eval" : "Step"} ${group.step}`),
      html("span", { class: "dots" }, group.completions.slice(0, 16).map((each) => html("i", { class: signOf(each.advantage) }))),
      html("b", {}, figure(mean(rewardsOf(group)))),
      html("small", {}, group.where),
    );
    button.addEventListener("click", () => {
      list.querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.setAttribute("aria-current", "true");
      detail.replaceChildren(...groupView(group));
      detail.scrollTop = 0;
    });
    return button;
  }

  function narrow() {
    const words = search.value.toLowerCase();
    const found = groups
      .filter((group) => !step.selectedIndex || group.step === steps[step.selectedIndex - 1])
      .filter(FILTERS[filter.value])
      .filter((group) => !words || textsOf(group).some((text) => text.toLowerCase().includes(words)));
    count.textContent = `${found.length} of ${groups.length}`;
    list.replaceChildren(...found.map(entry));
    detail.replaceChildren(html("p", { class: "muted" }, "No group matches."));
    list.children[Math.max(found.findIndex((group) => !isFlat(group)), 0)]?.click();
  }

  const controls = html("div", { class: "controls" }, step, filter, search, count);
  controls.addEventListener("input", narrow);
  narrow();
  return html("div", { class: "card browser" }, controls, list, detail);
}
