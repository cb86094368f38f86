if (window.frameElement) document.documentElement.classList.add("framed");

for (const button of document.querySelectorAll("button.copy")) {
  button.addEventListener("click", () => {
    // navigator.clipboard does not exist over plain HTTP, which is how many teams reach their own node.
    const code = button.parentElement.querySelector("pre");
    getSelection().selectAllChildren(code);
    // A selection loses its last newline, without which a patch does not apply.
    document.oncopy = (event) => {
      document.oncopy = null;
      event.clipboardData.setData("text/plain", code.textContent);
      event.preventDefault();
    };
    const copied = document.execCommand("copy");
    if (copied) getSelection().removeAllRanges();
    button.textContent = copied ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

document.querySelectorAll(".chart").forEach(mountChart);
