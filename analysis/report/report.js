"use strict";
// Everything from the data reaches the page as text nodes or attribute values, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const MAX_USERS = 6;
const MAX_FEATURES = 12;
const BLUES = [[239, 246, 252], [192, 216, 237], [101, 170, 212], [31, 110, 179], [8, 48, 107]];
const state = { user: data.opening.users[0], ...data.opening };
let bytes;

// Reading the packed tables

async function unpack() {
  const letters = atob(data.bytes);
  const packed = new Uint8Array(letters.length);
  for (let i = 0; i < packed.length; i++) packed[i] = letters.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function rowsOf({ starts, columns }, owner) {
  const rows = [];
  for (let index = starts[owner]; index < starts[owner + 1]; index++) {
    const row = { index };
    for (const [name, { at, width, base, scale = 1, texts }] of Object.entries(columns)) {
      let stored = 0;
      for (let k = 0; k < width; k++) stored += bytes[at + k * starts.at(-1) + index] * 256 ** k;
      row[name] = stored === 0 ? null : texts ? texts[stored + base] : (stored + base) / scale;
    }
    rows.push(row);
  }
  return rows;
}

const codesOf = (row) =>
  [row.feature, row.feature_a, row.feature_b, row.feature_c].filter((code) => code != null);
const nameOf = (row) => codesOf(row).map((code) => data.features[code]).join(" × ");
const evidence = (row) => Math.max(row.rows, Math.round(row.expected ?? 0));

// Numbers, and the parts that the page is built from

const count = (value) => (value == null ? "" : Math.round(value).toLocaleString("en"));
const fixed = (value, digits) => (value == null ? "" : value.toFixed(digits).replace("-", "−"));
const percent = (value) => (value == null ? "" : `${Math.round(100 * value)}%`);
const signed = (value, digits = 3) => (value > 0 ? "+" : "") + fixed(value, digits);
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const $ = (selector) => document.querySelector(selector);
const present = (children) => children.flat(Infinity).filter(Boolean);
const fill = (selector, ...children) => $(selector).replaceChildren(...present(children));

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}
const el = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (...text) => el("p", { class: "note" }, text);
const segment = (share, kind = "") => el("i", { class: kind, style: `width:${100 * share}%` });
const meter = (share) =>
  share != null && [el("span", { class: "meter" }, segment(share)), el("span", { class: "share" }, percent(share))];
const effect = (value) => el("span", { class: value > 0 ? "up" : value < 0 ? "down" : "" }, signed(value));
// A region that may scroll sideways must take the focus, or a keyboard cannot scroll it.
const scrolling = (label, child) =>
  el("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, child);

function shade(probability) {
  const place = Math.min(Math.max(probability, 0), 0.9999) * (BLUES.length - 1);
  const [low, high] = BLUES.slice(Math.floor(place));
  const colour = low.map((channel, i) => Math.round(channel + (high[i] - channel) * (place % 1)));
  return `background:rgb(${colour});color:${probability > 0.69 ? "white" : "black"}`;
}

/** Columns are {head, cell(row), text?, style?(row)}; the first names the row. */
function table(label, columns, rows, rowClass = () => "") {
  const kind = (column, i) => (i === 0 || column.text ? "" : "number");
  const line = (row) =>
    el("tr", { class: rowClass(row) }, columns.map((column, i) => {
      const attributes = { class: kind(column, i), style: column.style?.(row) ?? "" };
      return el(i ? "td" : "th", i ? attributes : { scope: "row" }, column.cell(row));
    }));
  const head = columns.map((column, i) => el("th", { scope: "col", class: kind(column, i) }, column.head));
  const body = el("tbody", {}, rows.map(line));
  return scrolling(label, el("table", {}, el("thead", {}, el("tr", {}, head)), body));
}

/** A table that starts with its first rows, and a button for the rest. */
function longTable(first, label, columns, rows, rowClass) {
  let shown = table(label, columns, rows.slice(0, first), rowClass);
  if (rows.length <= first) return shown;
  const all = `Show all ${count(rows.length)}`;
  const button = el("button", { type: "button", class: "more", "aria-expanded": false }, all);
  button.onclick = () => {
    const open = button.getAttribute("aria-expanded") === "false";
    const next = table(label, columns, open ? rows : rows.slice(0, first), rowClass);
    shown.replaceWith(next);
    shown = next;
    button.setAttribute("aria-expanded", open);
    button.textContent = open ? `Show the first ${first}` : all;
    if (!open) button.scrollIntoView({ block: "nearest" });
  };
  return [shown, button];
}

// One user

function selections(source, noun, first) {
  const title = `${noun}s`;
  const rows = rowsOf(source, state.user);
  const seen = (row) => evidence(row) > 0;
  rows.sort((a, b) => seen(b) - seen(a) || b.matters - a.matters || Math.abs(b.effect) - Math.abs(a.effect));
  const columns = present([
    { head: noun, cell: nameOf },
    { head: "Selected", cell: (row) => percent(row.probability) },
    source.columns.coin && { head: "Coin", cell: (row) => percent(row.coin) },
    { head: "Effect", cell: (row) => effect(row.effect) },
    { head: "Rows", cell: (row) => count(row.rows) },
    source.columns.expected && { head: "Expected", cell: (row) => fixed(row.expected, 1) },
    { head: "Matters", cell: (row) => (seen(row) ? meter(row.matters) : "no evidence") },
  ]);
  const omitted = source.omitted[state.user];
  return [
    el("h3", {}, title),
    rows.length
      ? longTable(first, title, columns, rows, (row) => (seen(row) ? "" : "unseen"))
      : note("None for this user."),
    omitted && note(`To keep the file small, it leaves out this user's ${plural(omitted, `weakest ${noun.toLowerCase()}`)}.`),
  ];
}

function explanation({ index, score, title }) {
  const terms = rowsOf(data.terms, index);
  if (!terms.length) return note("The report holds no explanation of this score.");
  terms.sort((a, b) => Math.abs(b.contribution) - Math.abs(a.contribution));
  const omitted = data.terms.omitted[index];
  const rest = Math.round(1000 * terms.reduce((sum, term) => sum - term.contribution, score));
  if (omitted || rest) {
    // Rounding moves each number by half a thousandth at most; a wider gap is not rounding.
    const gap = Math.abs(rest) <= (terms.length + 1) / 2 ? "Rounding" : "Not itemised";
    terms.push({ term: omitted ? plural(omitted, "smaller term") : gap, contribution: rest / 1000 });
  }
  terms.push({ term: "Score", total: true });
  const columns = [
    { head: "Term", cell: (row) => row.term },
    { head: "Kind", cell: (row) => row.kind, text: true },
    { head: "Selected", cell: (row) => percent(row.probability) },
    { head: "Adds", cell: (row) => (row.total ? fixed(score, 3) : effect(row.contribution)) },
  ];
  return table(`Why ${title}`, columns, terms, (row) => (row.total ? "total" : ""));
}

function showUser(user) {
  state.user = (user + data.users.length) % data.users.length;
  fill("#user-name", `User ${data.users[state.user]}`);
  fill("#find output");
  fill("#features", selections(data.inclusion, "Feature", 10));
  fill("#pairs", selections(data.pairs, "Pair", 8));
  fill("#triples", data.triples && selections(data.triples, "Triple", 5));
  const items = rowsOf(data.recommendations, state.user).map((item, i) =>
    el("details", i ? {} : { open: "" },
      el("summary", {},
        el("span", { class: "title" }, `${item.rank}. ${item.title}`),
        el("span", { class: "number" }, fixed(item.score, 3))),
      explanation(item)));
  fill("#recommendations", items.length ? items : note("None for this user."));
  const groups = data.membership ? rowsOf(data.membership, state.user) : [];
  const likely = groups.filter((row) => row.probability > 0).sort((a, b) => b.probability - a.probability);
  $("#membership").hidden = !likely.length;
  fill("#membership", "Belongs to ", likely.map((row) => `group ${row.group} (${percent(row.probability)})`).join(", "), ".");
}

/** Call `found` with the user whose id is typed in the form; it may return a complaint. */
function finder(form, found) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const typed = form.elements.user.value;
    const folded = (text) => text.trim().toLowerCase();
    let user = data.users.indexOf(typed);
    if (user < 0) user = data.users.findIndex((id) => folded(id) === folded(typed));
    const complaint = user < 0 ? `This report holds no user “${typed}”.` : found(user);
    form.querySelector("output").textContent = complaint ?? "";
    if (!complaint) form.elements.user.value = "";
  };
}

// Users and priors side by side

function heatmap({ inclusion, pairs }, user, context = "") {
  const place = (a, b = a) => Math.min(a, b) * data.features.length + Math.max(a, b);
  const rows = [...rowsOf(inclusion, user), ...rowsOf(pairs, user)];
  const cells = new Map(rows.map((row) => [place(...codesOf(row)), row]));
  const cell = (a, b) => {
    const row = cells.get(place(a, b));
    const own = a === b ? "own" : "";
    if (!row || !evidence(row)) {
      const why = !row && pairs.omitted[user] ? "no evidence, or left out" : "no evidence";
      return el("td", { class: `none ${own}`, title: why }, el("span", { class: "spoken" }, why));
    }
    const rows = count(row.rows) + (row.expected == null ? "" : `/${count(row.expected)}`);
    const title = `${nameOf(row)}: selected ${percent(row.probability)}, effect ${signed(row.effect)}, rows ${rows}`;
    const size = Math.abs(row.effect) < 0.005 ? "0.00" : signed(row.effect, 2);
    return el("td", { class: own, style: shade(row.probability), title },
      el("b", {}, percent(row.probability)), " ", el("span", {}, size), " ", el("span", {}, rows));
  };
  const label = (scope, code) => el("th", { scope, title: data.features[code] }, el("span", {}, data.features[code]));
  const name = `User ${data.users[user]}`;
  return scrolling(name + context, el("table", { class: "heat" },
    el("caption", {}, name),
    el("thead", {}, el("tr", {}, el("td", {}), state.features.map((code) => label("col", code)))),
    el("tbody", {}, state.features.map((a) => el("tr", {}, label("row", a), state.features.map((b) => cell(a, b)))))));
}

function key(fits) {
  const swatch = (kind, style = "") => el("span", { class: `swatch ${kind}`, style });
  const ramp = `background:linear-gradient(90deg,${BLUES.map((colour) => `rgb(${colour})`)})`;
  const cut = fits.some(({ pairs }) => state.users.some((user) => pairs.omitted[user]));
  const rows = data.inclusion.columns.expected ? "rows chosen / expected" : "rows";
  return [
    ["Selected: 0%", swatch("ramp", ramp), "100%"],
    [`In a cell: probability, effect, ${rows}`],
    [swatch("own"), "a feature; the rest are pairs"],
    [swatch("none"), cut ? "no evidence, or a weak pair left out to keep the file small" : "no evidence"],
  ].map((parts) => el("span", {}, parts));
}

function showComparison() {
  const remove = (user) => {
    state.users = state.users.filter((other) => other !== user);
    showComparison();
    fill("#add output");
    $("#add input").focus();
  };
  fill("#compared", state.users.map((user) => {
    const attributes = { type: "button", "aria-label": `Remove user ${data.users[user]}` };
    return el("button", { ...attributes, onclick: () => remove(user) }, `${data.users[user]} ✕`);
  }));
  const panels = (fit, context) =>
    state.users.length && state.features.length
      ? state.users.map((user) => heatmap(fit, user, context))
      : note("Choose at least one user and one feature.");
  fill("#panels", panels(data));
  fill("#compare .key", key([data]));
  fill("#prior-panels", data.priors.length && [
    note("The users and features are those chosen under ", el("a", { href: "#compare" }, "Side by side"), "."),
    data.priors.map((fit) => [el("h3", {}, fit.label), el("div", { class: "panels" }, panels(fit, `, ${fit.label}`))]),
    el("div", { class: "key" }, key(data.priors)),
  ]);
}

function addUser(user) {
  if (state.users.includes(user)) return `User ${data.users[user]} is already shown.`;
  if (state.users.length >= MAX_USERS) return `Up to ${MAX_USERS} users fit: remove one first.`;
  state.users.push(user);
  showComparison();
}

function choice(name, code) {
  const box = el("input", { type: "checkbox" });
  box.checked = state.features.includes(code);
  box.onchange = () => {
    const full = box.checked && state.features.length >= MAX_FEATURES;
    fill("#too-many", full && `Up to ${MAX_FEATURES} features fit: untick one first.`);
    if (full) box.checked = false;
    state.features = box.checked ? [...state.features, code] : state.features.filter((other) => other !== code);
    showComparison();
  };
  return el("label", {}, box, " ", name);
}

// The population and the fit

function showReach() {
  const { rows, everyone, nobody } = data.reachRule;
  const sample = (kind) => el("span", { class: "meter sample" }, segment(1, kind));
  fill("#reach-rule",
    `A feature is judged on this report's users who have ${rows} or more rows of evidence on it. `,
    "It matters to a user when it is more likely than not to be on, with an effect that is not negligible.",
    el("br", {}), sample("up"), "raises their scores", sample("down"), "lowers them");
  const bar = (row) => el("span", { class: "meter wide" }, segment(row.up / row.users), segment(row.down / row.users, "down"));
  const columns = [
    { head: "Feature", cell: (row) => row.feature },
    { head: "Matters to", cell: (row) => [bar(row), percent(row.share)], text: true },
    { head: "Raises for", cell: (row) => count(row.up) },
    { head: "Lowers for", cell: (row) => count(row.down) },
    { head: "Of users", cell: (row) => count(row.users) },
    { head: "Selected", cell: (row) => percent(row.probability) },
    { head: "Mean effect", cell: (row) => effect(row.effect) },
    { head: "Mean rows", cell: (row) => count(row.rows) },
  ];
  const titles = {
    everyone: `To everyone, or nearly (${percent(everyone)} or more)`,
    some: "To some",
    nobody: `To nobody, or nearly (${percent(nobody)} or fewer)`,
    unknown: "Too few users have evidence to say",
  };
  fill("#reach", Object.entries(titles).map(([reach, title]) => {
    const rows = data.reach.filter((row) => row.reach === reach);
    if (reach === "unknown" && !rows.length) return null;
    const body = !rows.length ? note("No features.")
      : reach === "unknown" ? note(rows.map((row) => row.feature).join(" · "))
      : longTable(10, title, columns, rows);
    return el("div", { id: `reach-${reach}` }, el("h3", {}, title), body);
  }));
}

function showGroups() {
  const sizes = new Map(data.rates.map((row) => [row.group, row.users]));
  const features = new Map(data.rates.map((row) => [row.feature, new Map()]));
  for (const row of data.rates) features.get(row.feature).set(row.group, row.rate);
  const weighted = (rates, f) => [...rates].reduce((sum, [group, rate]) => sum + sizes.get(group) * f(rate), 0);
  const rows = [...features].map(([feature, rates]) => {
    const mean = weighted(rates, (rate) => rate) / (weighted(rates, () => 1) || 1);
    return { feature, rates, spread: weighted(rates, (rate) => (rate - mean) ** 2) };
  });
  const columns = [...sizes].map(([group, size]) => ({
    head: [`Group ${group} `, el("br", {}), plural(Math.round(size), "user")],
    cell: (row) => percent(row.rates.get(group)),
    style: (row) => shade(row.rates.get(group) ?? 0),
  }));
  columns.unshift({ head: "Feature", cell: (row) => row.feature });
  fill("#rates", longTable(12, "Groups", columns, rows.sort((a, b) => b.spread - a.spread)));
}

function curve(title, column) {
  const points = data.curves.epochs.filter((row) => row[column] != null);
  if (!points.length) return null;
  const values = points.map((row) => row[column]);
  const [first, last] = [points[0], points.at(-1)];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = (row) => 56 + (330 * (row.epoch - first.epoch)) / (last.epoch - first.epoch || 1);
  const y = (value) => 150 - (138 * (value - low)) / (high - low || 1);
  const best = points.find((row) => row.epoch === data.curves.best);
  const marked = best ?? last;
  const said = `${best ? "Kept" : "Last"}: epoch ${marked.epoch}, at ${fixed(marked[column], 3)}.`;
  const attributes = { viewBox: "0 0 400 178", role: "img", "aria-label": `${title} by epoch. ${said}` };
  return el("figure", {}, el("figcaption", {}, title),
    svg("svg", attributes,
      [low, (low + high) / 2, high].map((value) => [
        svg("line", { x1: 56, x2: 386, y1: y(value), y2: y(value) }),
        svg("text", { x: 50, y: y(value) + 4, "text-anchor": "end" }, fixed(value, 3)),
      ]),
      svg("text", { x: 56, y: 170 }, `epoch ${first.epoch}`),
      svg("text", { x: 386, y: 170, "text-anchor": "end" }, `${last.epoch}`),
      svg("polyline", { points: points.map((row) => `${x(row)},${y(row[column])}`).join(" ") }),
      svg("circle", { cx: x(marked), cy: y(marked[column]), r: 4 })),
    note(said));
}

function showFit() {
  const words = { ok: "✓ OK. ", warning: "⚠ Warning. " };
  fill("#health", data.health.map(([level, text]) => el("li", { class: level }, el("b", {}, words[level]), text)));
  const warnings = data.health.filter(([level]) => level === "warning").length;
  fill("#alert", warnings && ["⚠ ", el("a", { href: "#fit" }, `${plural(warnings, "warning")} about this fit`)]);
  if (data.curves) {
    fill("#curves", curve("ELBO per row", "elbo"), curve(`Validation ${data.curves.metric}`, "validation"));
  }
}

async function start() {
  fill("#alert");
  bytes = await unpack();
  fill("#summary", data.summary.map(([label, text]) => el("div", {}, el("dt", {}, label), el("dd", {}, text))));
  fill("#held", data.users.length < data.totalUsers
    ? `This report holds ${count(data.users.length)} of ${plural(data.totalUsers, "user")}${data.held ? `: ${data.held.replace(/\.$/, "")}` : ""}.`
    : `This report holds every user (${count(data.users.length)}).`);
  build($("#user-ids"), {}, data.users.map((id) => el("option", { value: id })));
  finder($("#find"), showUser);
  finder($("#add"), addUser);
  $("#previous").onclick = () => showUser(state.user - 1);
  $("#next").onclick = () => showUser(state.user + 1);
  fill("#choices", data.features.map(choice));
  showUser(state.user);
  showComparison();
  showReach();
  showFit();
  if (data.rates) showGroups();
  if (data.comparison) {
    const { head, numeric, rows } = data.comparison;
    const columns = head.map((name, i) => ({ head: name, cell: (row) => row[i], text: !numeric[i] }));
    fill("#comparison", table("Comparison of priors", columns, rows));
  }
  for (const [id, shown] of [["groups", data.rates], ["priors", data.priors.length || data.comparison]]) {
    $(`#${id}`).hidden = $(`nav [href="#${id}"]`).hidden = !shown;
  }
  $("main").hidden = false;
}

start().catch((error) => {
  fill("#alert", `The report could not be opened; it needs a browser from 2023 or later. ${error}`);
  throw error;
});
