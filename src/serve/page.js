const $ = (id) => document.getElementById(id);
const png = (base64) => `data:image/png;base64,${base64}`;
// How far each key goes forward, and turns to the left.
const KEYS = { ArrowUp: [1, 0], ArrowDown: [-1, 0], ArrowLeft: [0, 1], ArrowRight: [0, -1] };

const model = await (await fetch("api/model")).json();
const held = new Set();
// Each has the model's state, its frame and the robot's pose.
let steps = [];
let queue = Promise.resolve();

async function post(path, question) {
  const response = await fetch(`api/${path}`, { method: "POST", body: JSON.stringify(question) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// Jobs run one at a time, in the order in which they were asked for.
function enqueue(job) {
  queue = queue
    .then(job)
    .then(() => ($("error").textContent = ""))
    .catch((error) => {
      held.clear();
      $("error").textContent = error.message;
    })
    .then(draw);
}

function draw() {
  $("undo").disabled = $("save").disabled = steps.length < 2;
  if (!steps.length) return;
  const { frame, x, y, yaw } = steps.at(-1);
  $("view").src = png(frame);
  $("status").textContent =
    `step ${steps.length - 1}: ${x.toFixed(2)} m ahead, ${y.toFixed(2)} m left, turned ${Math.round((yaw * 180) / Math.PI)}°`;
  const reach = 1.2 * Math.max(8 * model.spacing, ...steps.map((step) => Math.hypot(step.x, step.y)));
  $("map").setAttribute("viewBox", [-reach, -reach, 2 * reach, 2 * reach].join(" "));
  $("path").setAttribute("points", steps.map((step) => `${-step.y},${-step.x}`).join(" "));
  $("robot").setAttribute("transform", `translate(${-y} ${-x}) rotate(${(-yaw * 180) / Math.PI}) scale(${reach / 8})`);
}

async function begin(situation) {
  const { state, present } = await post("predict", situation);
  steps = [{ state, frame: present, x: 0, y: 0, yaw: 0 }];
}

// One frame's worth of the robot's usual motion.
async function drive(keys) {
  if (!steps.length) return;
  const [ahead, side] = [0, 1].map((axis) => keys.reduce((sum, key) => sum + KEYS[key][axis], 0));
  const [nearest, farthest] = model.offsets;
  // Robots seldom reverse, so backing up is asked for as a look into the past, where the model knows that.
  const frames = ahead < 0 && nearest < 0 ? Math.min(-1, farthest) : Math.max(1, nearest);
  const turn = side * Math.min(Math.max(model.motion_prior.deviation[2], 0.05), 0.3);
  const forward = ahead * model.spacing * Math.abs(frames);
  const action = { forward, left: (forward * turn) / 2, turn, seconds: frames / model.fps };
  const from = steps.at(-1);
  const { state, present } = await post("predict", { state: from.state, actions: [action], seed: steps.length });
  const [cos, sin] = [Math.cos(from.yaw), Math.sin(from.yaw)];
  const [x, y] = [from.x + cos * forward - sin * action.left, from.y + sin * forward + cos * action.left];
  steps.push({ state, frame: present, x, y, yaw: from.yaw + turn });
}

// A key that stays down drives on as fast as the model can, up to 30 frames a second.
let repeating;
function repeat(delay) {
  clearTimeout(repeating);
  repeating = setTimeout(() => {
    if (!held.size) return;
    const soonest = performance.now() + 1000 / 30;
    enqueue(() => held.size && drive([...held]));
    queue.then(() => repeat(soonest - performance.now()));
  }, delay);
}

const undo = () => enqueue(() => steps.length > 1 && steps.pop());

addEventListener("keydown", (event) => {
  if (event.altKey || event.metaKey || event.ctrlKey) return;
  if (event.key === "Backspace") return undo();
  if (!(event.key in KEYS)) return;
  event.preventDefault();
  if (event.repeat) return;
  const keys = [...held.add(event.key)];
  enqueue(() => drive(keys));
  repeat(250);
});
addEventListener("keyup", (event) => held.delete(event.key));
addEventListener("blur", () => held.clear());
for (const button of document.querySelectorAll("[data-key]")) {
  button.onclick = () => enqueue(() => drive([button.dataset.key]));
}
$("undo").onclick = undo;

$("save").onclick = () =>
  enqueue(async () => {
    // A drive too long for one request is sped up.
    const bytes = steps.reduce((sum, step) => sum + step.frame.length, 0);
    const stride = Math.ceil(Math.max(steps.length / 2000, bytes / 16e6));
    const frames = steps.filter((_, place) => place % stride === 0).map((step) => step.frame);
    const { gif } = await post("animation", { frames });
    Object.assign(document.createElement("a"), { href: `data:image/gif;base64,${gif}`, download: "drive.gif" }).click();
  });

const asDataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

$("upload").onchange = ({ target }) => {
  const files = [...target.files].sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
  target.value = "";
  enqueue(async () => {
    const context = await Promise.all(files.slice(-model.context_size).map(asDataUrl));
    // With too few, the robot is taken to have stood still.
    await begin({ context: [...Array(model.context_size - context.length).fill(context[0]), ...context] });
  });
};

$("name").textContent = document.title = model.step === null ? model.name : `${model.name}, step ${model.step}`;
model.starts.forEach((frame, start) => {
  const button = $("starts").appendChild(document.createElement("button"));
  button.append(Object.assign(new Image(), { src: png(frame), alt: `Start ${start + 1}` }));
  button.onclick = () => enqueue(() => begin({ start }));
});
enqueue(() => model.starts.length && begin({ start: 0 }));
