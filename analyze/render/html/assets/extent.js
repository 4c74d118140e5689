// One switch for the whole page: figures per step, or summed over the whole trace.

const extent = { isWhole: false, watchers: [] };

/** Of something that comes per step and then for the whole trace, or in one form only. */
const chosenForm = (forms) => forms.at(extent.isWhole ? -1 : 0);

function extentSwitch() {
  const option = (text, isWhole) => {
    const choose = () => {
      if (extent.isWhole === isWhole) return;
      extent.isWhole = isWhole;
      for (const watcher of extent.watchers) watcher();
    };
    const control = button(text, choose, { "aria-pressed": extent.isWhole === isWhole });
    extent.watchers.push(() => control.setAttribute("aria-pressed", extent.isWhole === isWhole));
    return control;
  };
  const attributes = { class: "switch", role: "group", "aria-label": "Figures of the module tree, flame graph and tables" };
  return html("span", attributes, option("Per step", false), option("Whole trace", true));
}
