// Curves and stacked bars over the steps, with the values under the pointer in the legend.

const COLOURS = 6;
const MARGIN = { left: 48, right: 12, top: 10, bottom: 22 };

// Round values from at most `low` to at least `high`.
function ticks(low, high, count, whole) {
  if (high - low <= 1e-6 * Math.abs(high)) [low, high] = high ? [Math.min(0, high), Math.max(0, high)] : [0, 1];
  const rough = high / count - low / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].map((each) => each * power).find((each) => each >= rough * 0.999), whole ? 1 : 0);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function frame(width, height, [left, right], values, resumes) {
  const levels = ticks(Math.min(...values), Math.max(...values), 4);
  const [low, high] = [levels[0], levels.at(-1)];
  const [span, floor] = [width - MARGIN.left - MARGIN.right, height - MARGIN.bottom];
  const x = (step) => MARGIN.left + ((step - left) / (right - left)) * span;
  const y = (value) => floor - ((value - low) / (high - low)) * (floor - MARGIN.top);
  const upright = (step, kind) => svg("line", { class: kind, x1: x(step), x2: x(step), y1: MARGIN.top, y2: floor });
  const inside = (step) => step >= left && step <= right;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img" },
    levels.map((level) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(level), y2: y(level) }),
      svg("text", { x: MARGIN.left - 7, y: y(level) + 4, "text-anchor": "end" }, figure(level)),
    ]),
    ticks(left, right, width / 80, true)
      .filter(inside)
      .map((step) => svg("text", { x: x(step), y: height - 5, "text-anchor": "middle" }, figure(step))),
    resumes.filter(inside).map((step) => upright(step, "resume")),
  );
  const stepAt = (event) => {
    const box = plot.getBoundingClientRect();
    return left + ((((event.clientX - box.left) / box.width) * width - MARGIN.left) / span) * (right - left);
  };
  return { plot, x, y, upright, stepAt };
}

const nearest = (points, step) =>
  points.reduce((best, point) => (Math.abs(point[0] - step) < Math.abs(best[0] - step) ? point : best));

// `resting` gives a series' text while the pointer is elsewhere.
function card(title, series, { plot, upright, stepAt }, resting) {
  const values = series.map((each) => html("b", {}, resting(each)));
  const at = html("span", { class: "muted" });
  const cursor = plot.appendChild(svg("g", {}));
  plot.setAttribute("aria-label", title);
  plot.addEventListener("pointermove", (event) => {
    const [step] = nearest(series.flatMap((each) => each.points), stepAt(event));
    cursor.replaceChildren(upright(step, "cursor"));
    at.textContent = `step ${figure(step)}`;
    series.forEach((each, index) => (values[index].textContent = figure(each.points.find(([own]) => own === step)?.[1])));
  });
  plot.addEventListener("pointerleave", () => {
    cursor.replaceChildren();
    at.textContent = "";
    series.forEach((each, index) => (values[index].textContent = resting(each)));
  });
  const keys = series.map((each, index) => html("li", {}, html("i", { class: `c${index % COLOURS}` }), each.label, values[index]));
  return html("figure", { class: "card" }, html("figcaption", {}, title, at), plot, html("ul", { class: "legend" }, keys));
}

function curveChart({ title, series }, range, resumes) {
  const values = series.flatMap((each) => each.points.map(([, value]) => value));
  const view = frame(360, 170, range, values, resumes);
  series.forEach(({ points, evaluation }, index) => {
    const places = points.map(([step, value]) => [view.x(step), view.y(value)]);
    const dots = points.length <= (evaluation ? 60 : 30) ? places : [];
    view.plot.append(
      svg(
        "g",
        { class: `c${index % COLOURS} ${evaluation ? "evaluation" : ""}` },
        svg("polyline", { points: places.join(" ") }),
        dots.map(([cx, cy]) => svg("circle", { cx, cy, r: evaluation ? 3.2 : 2.2 })),
      ),
    );
  });
  return card(title, series, view, (each) => figure(each.points.at(-1)[1]));
}

// A bar covers the steps since the line before it, of which it is the mean.
function timeChart(series, resumes) {
  const steps = series[0].points.map(([step]) => step);
  const before = steps.map((step, index) => (index ? steps[index - 1] : step - 1));
  const totals = steps.map((_, index) => sum(series.map((each) => each.points[index][1])));
  const view = frame(1140, 190, [before[0] + 0.5, steps.at(-1) + 0.5], [0, ...totals], resumes.map((step) => step + 0.5));
  steps.forEach((step, index) => {
    const [from, to] = [view.x(before[index] + 0.5), view.x(step + 0.5)];
    const gap = steps.length <= 100 ? (to - from) * 0.12 : 0;
    let base = 0;
    series.forEach(({ points }, colour) => {
      const [bottom, top] = [view.y(base), view.y((base += points[index][1]))];
      const box = { x: from + gap, width: to - from - 2 * gap, y: top, height: Math.max(bottom - top, 0) };
      view.plot.append(svg("rect", { class: `c${colour % COLOURS}`, ...box }));
    });
  });
  const seconds = ({ points }) => sum(points.map(([step, value], index) => value * (step - before[index])));
  const whole = sum(series.map(seconds));
  const share = (each) => `${Math.round((100 * seconds(each)) / (whole || 1))}%`;
  return { node: card("Seconds a step, on rank 0", series, view, share), perStep: whole / (steps.at(-1) - before[0]) };
}
