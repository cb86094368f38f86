// Draws the charts that charts.py describes. Text from a report reaches the page only through fillText and textContent.

const FONT = "Inter, system-ui, sans-serif";
const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const px = (size) => size * uPlot.pxRatio;

function seriesOptions(line) {
  if (line.style.endsWith("bar")) {
    const fill = colour(line.style === "bar" ? "accent" : "bad");
    // Stated in x units, since uPlot would otherwise widen a bar up to its next neighbour in the same series.
    const inUnits = (values) => ({ unit: 1, values: (plot) => plot.data[0].map(values) });
    const paths = uPlot.paths.bars({ disp: { x0: inUnits((x) => x - 0.44), size: inUnits(() => 0.88) } });
    return { fill, stroke: fill, width: 0, paths, points: { show: false } };
  }
  const repaired = line.style === "repaired";
  const stroke = colour(repaired ? "good" : "accent");
  const points = { show: line.points.length <= 40, size: 5, fill: stroke };
  return { stroke, width: line.points.length > 200 ? 1 : 1.5, dash: repaired ? [px(5), px(3)] : [], spanGaps: true, points };
}

function axisOptions(ticks, more) {
  const fixed = ticks && { splits: () => ticks.map(([at]) => at), values: () => ticks.map(([, label]) => label) };
  const grid = { stroke: colour("well"), width: 1 };
  return { stroke: colour("muted"), font: `11px ${FONT}`, grid, ticks: { ...grid, size: 4 }, ...fixed, ...more };
}

function stroke(ctx, name, dash, ...segments) {
  Object.assign(ctx, { strokeStyle: colour(name)(), lineWidth: px(1) });
  ctx.setLineDash(dash.map(px));
  ctx.beginPath();
  for (const [x0, y0, x1, y1] of segments) {
    ctx.moveTo(x0, y0);
    ctx.lineTo(x1, y1);
  }
  ctx.stroke();
}

function label(ctx, name, text, x, y, textAlign) {
  Object.assign(ctx, { font: `600 ${px(11)}px ${FONT}`, textAlign, textBaseline: "bottom", lineJoin: "round" });
  Object.assign(ctx, { fillStyle: colour(name)(), strokeStyle: colour("card")(), lineWidth: px(3) });
  ctx.setLineDash([]);
  ctx.strokeText(text, x, y);
  ctx.fillText(text, x, y);
}

function drawUnsafeRanges(plot, chart) {
  const { ctx, bbox: { left, top, width, height } } = plot;
  for (const range of chart.unsafe) {
    const [from, to] = range.map((x) => Math.min(Math.max(plot.valToPos(x, "x", true), left), left + width));
    const hatch = [];
    for (let x = from - height; x < to; x += px(7)) hatch.push([x, top + height, x + height, top]);
    ctx.save();
    ctx.beginPath();
    ctx.rect(from, top, to - from, height);
    ctx.clip();
    stroke(ctx, "bad-mark", [], ...hatch);
    ctx.restore();
  }
}

function drawAnnotations(plot, chart) {
  const { ctx, bbox: { left, top, width, height } } = plot;
  const toX = (x) => plot.valToPos(x, "x", true);
  const toY = (y) => plot.valToPos(y, "y", true);
  const inView = ([x]) => x >= plot.scales.x.min && x <= plot.scales.x.max;
  ctx.save();
  for (const [at, text] of chart.limits) {
    stroke(ctx, "warn", [2, 3], [left, toY(at), left + width, toY(at)]);
    label(ctx, "warn", text, left + px(18), toY(at) - px(2), "left");
  }
  for (const [at, text] of chart.marks.filter(inView)) {
    stroke(ctx, "bad", [], [toX(at), top, toX(at), top + height]);
    label(ctx, "bad", text, toX(at), top - px(2), "center");
  }
  const arm = px(3.5);
  for (const { points, style } of chart.lines.toReversed()) {
    const isBadBar = style === "bad-bar";
    const marked = points.filter(inView).filter(([, level]) => isBadBar || level === chart.non_finite_at);
    const crosses = marked.flatMap(([at, level]) => {
      const [x, y] = [toX(at), toY(level) - (isBadBar ? 2 * arm : 0)];
      return [[x - arm, y - arm, x + arm, y + arm], [x - arm, y + arm, x + arm, y - arm]];
    });
    stroke(ctx, style === "repaired" || document.querySelector("header.healthy") ? "good" : "bad", [], ...crosses);
  }
  ctx.restore();
}

function showTip(plot, chart, tip) {
  tip.hidden = plot.cursor.idx == null;
  if (tip.hidden) return;
  const x = plot.data[0][plot.cursor.idx];
  const nearest = (line) => line.points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
  const texts = chart.x_ticks
    ? chart.lines.flatMap((line) => line.points).filter(([at]) => at === x).map(([, , text]) => text)
    : chart.lines.map((line) => `${line.label}: ${nearest(line)[2]}`);
  tip.textContent = texts.join("\n");
  const offset = plot.over.offsetLeft + plot.cursor.left;
  const flipped = offset > plot.width / 2;
  tip.style.left = flipped ? "" : `${offset + 12}px`;
  tip.style.right = flipped ? `${plot.width - offset + 12}px` : "";
}

function followKeys(plot, element) {
  element.addEventListener("blur", () => plot.setCursor({ left: -10, top: -10 }));
  element.addEventListener("keydown", (event) => {
    const [at, last] = [plot.cursor.idx ?? -1, plot.data[0].length - 1];
    const next = { ArrowRight: at + 1, ArrowLeft: at - 1, PageDown: at + 20, PageUp: at - 20, Home: 0, End: last };
    if (!(event.key in next)) return;
    event.preventDefault();
    const x = plot.data[0][Math.min(Math.max(next[event.key], 0), last)];
    plot.setCursor({ left: plot.valToPos(x, "x"), top: 10 });
  });
}

function mountChart(element) {
  const chart = JSON.parse(element.querySelector("script").textContent);
  const isHistogram = chart.x_ticks !== null;
  const yTicks = chart.non_finite_at === null ? chart.y_ticks : [...chart.y_ticks, [chart.non_finite_at, "NaN, Inf"]];
  const heights = [0, 1, ...yTicks.map(([at]) => at)];
  const size = () => ({ width: element.clientWidth, height: Number(element.dataset.height) });
  const padded = (_, min, max) => [min - (max - min || 1) / 80, max + (max - min || 1) / 80];
  const wholeNumbers = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));
  const options = {
    ...size(),
    padding: [chart.marks.length ? 18 : 6, 18, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: !isHistogram } },
    scales: {
      x: { time: false, range: isHistogram ? [-1, chart.x_ticks.at(-1)[0] + 1] : padded },
      y: { range: [Math.min(...heights) - (isHistogram ? 0 : 0.04), Math.max(...heights) + 0.09] },
    },
    axes: [
      axisOptions(chart.x_ticks, { label: chart.x_label, labelFont: `11px ${FONT}`, labelSize: 16, size: 26, incrs: wholeNumbers }),
      axisOptions(yTicks, { size: 64 }),
    ],
    series: [{}, ...chart.lines.map(seriesOptions)],
    hooks: {
      drawAxes: [(plot) => drawUnsafeRanges(plot, chart)],
      draw: [(plot) => drawAnnotations(plot, chart)],
      setCursor: [(plot) => showTip(plot, chart, element.querySelector(".tip"))],
    },
  };
  const tables = chart.lines.map(({ points }) => [points.map(([x]) => x), points.map(([, y]) => y)]);
  const plot = new uPlot(options, uPlot.join(tables), element);
  followKeys(plot, element);
  new ResizeObserver(() => element.clientWidth !== plot.width && plot.setSize(size())).observe(element);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
}
