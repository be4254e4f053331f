// Shows the model's name, or a choice of models, and what the page cannot do with the chosen one.

import { $, setOptions, setText } from "./dom.js";
import { chooseModel, chosenModel, onServer, server } from "./watch.js";

/** Follows the server's models, which change when it is restarted with others. */
export function showModels() {
  const select = $("#models");
  let servedNames = null;
  select.addEventListener("change", () => {
    setText($("#model-notice"), "");
    chooseModel(select.value);
  });
  onServer(() => {
    const model = chosenModel();
    if (!model) return;
    const ids = server.offers.models.map(({ id }) => id);
    setOptions(select, ids.map((id) => [id, id]), model.id);
    select.hidden = ids.length < 2;
    $("#model").hidden = !select.hidden;
    setText($("#model"), model.id);
    setText($("#no-panel"), withoutPanel(model));
    document.title = `${model.id} · omni`;
    const names = ids.join(", ");
    if (servedNames && names !== servedNames) {
      setText($("#model-notice"), `The server was restarted, and now serves ${names}.`);
    }
    servedNames = names;
  });
}

function withoutPanel({ id, panels, other_routes: routes }) {
  if (Object.keys(panels).length) return "";
  const uses = Object.entries(routes).map(([ability, path]) => ` Programs can get its ${ability} from POST ${path}.`);
  return `The playground has no panel for ${id}.${uses.join("")}`;
}
