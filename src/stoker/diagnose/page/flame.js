// Lays out the flame graph, and lets it be zoomed and walked call by call.

function flame(chart) {
  const ROW = 23; // pixels
  const plot = chart.querySelector(".st-plot");
  const { labels, boxes } = dataOf(chart);
  const everything = { count: 0, start: 0, used: 0, depth: -1, children: [] };
  const calls = [];
  for (const [above, label, count] of boxes) {
    const parent = calls[above] ?? everything;
    const call = { ...labels[label], parent, count, start: parent.start + parent.used, used: 0, children: [] };
    Object.assign(call, { depth: parent.depth + 1, stage: parent.stage ?? call });
    parent.used += count;
    parent.children.push(call);
    calls.push(call);
  }
  everything.count = everything.used;
  let zoomed = everything;
  let chosen = calls[0];
  let drawn = new Map();

  function draw(root) {
    hideTip();
    zoomed = root;
    drawn = new Map();
    const shown = document.createDocumentFragment();
    let deepest = 0;
    for (const call of calls) {
      const left = Math.max(call.start - root.start, 0) / root.count;
      const width = Math.min(call.start + call.count - root.start, root.count) / root.count - left;
      if (width < 0.0005) continue; // It is outside, or under a pixel wide until its caller is zoomed.
      const box = shown.appendChild(make("div", `st-box st-${call.kind}`));
      if (width > 0.02) box.append(call.name, make("code", "", call.source));
      box.classList.toggle("st-above", call.depth < root.depth);
      box.style.cssText = `left:${left * 100}%;width:${width * 100}%;top:${call.depth * ROW}px`;
      box.onpointermove = (event) => describe(call, event);
      box.onclick = (event) => (draw(call === zoomed ? call.parent : call), choose(call, event));
      drawn.set(call, box);
      deepest = Math.max(deepest, call.depth);
    }
    plot.replaceChildren(shown);
    plot.style.height = `${(deepest + 1) * ROW}px`;
  }

  function describe(call, event) {
    const share = Number(((100 * call.count) / call.stage.count).toFixed(1));
    const samples = counted(call.count, "sample") + (call === call.stage ? "" : `, ${share}% of ${call.stage.name}`);
    showTip([call.name, call.source, call.place, samples], drawn.get(call), event);
  }

  function choose(call, event) {
    if (!drawn.has(call)) draw(call.parent);
    if (!drawn.has(call)) draw(call);
    plot.querySelector(".st-chosen")?.classList.remove("st-chosen");
    chosen = call;
    drawn.get(call).classList.add("st-chosen");
    if (!event) drawn.get(call).scrollIntoView({ block: "nearest" });
    describe(call, event);
  }

  function beside(step) {
    const row = calls.filter((call) => call.depth === chosen.depth);
    return row[row.indexOf(chosen) + step];
  }

  onKey(plot, (key) => {
    const move = {
      ArrowUp: () => chosen.depth > 0 && chosen.parent,
      ArrowDown: () => chosen.children[0],
      ArrowLeft: () => beside(-1),
      ArrowRight: () => beside(1),
      Enter: () => draw(chosen),
      Escape: () => (draw(everything), drawn.has(chosen) ? chosen : calls[0]),
    }[key];
    if (move) choose(move() || chosen);
    return move;
  });
  plot.addEventListener("focus", () => plot.matches(":focus-visible") && choose(drawn.has(chosen) ? chosen : calls[0]));
  plot.addEventListener("mouseleave", hideTip);
  chart.querySelector("button").addEventListener("click", () => draw(everything));
  draw(everything);

  // A thin, deep spike is left to scroll. The height stays, or a zoom would move the page under the pointer.
  const depth = calls.reduce((most, call) => Math.max(most, call.count > everything.count / 100 ? call.depth : 0), 3);
  plot.parentElement.style.height = `${Math.min((depth + 1.5) * ROW, plot.offsetHeight)}px`;
}

document.querySelectorAll(".st-flame").forEach(flame);
