import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/target/"] },
  js.configs.recommended,
  { files: ["tests/**", "examples/**"], languageOptions: { globals: globals.node } },
  { files: ["replay/**"], languageOptions: { globals: globals.browser } },
];
