package sdk

import (
	"fmt"

	"github.com/anthropics/anthropic-sdk-go"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/responses"
	"github.com/openai/openai-go/v3/shared"
)

// callWithTools makes calls with functions and the usual settings, which a limit in money must let
// pass, and calls that cost more than the prices state, which it must not.
func callWithTools(r *rig) {
	client, claude := r.openAI("tools"), r.anthropic("tools")
	schema := map[string]any{"type": "object", "properties": map[string]any{"model": map[string]any{"type": "string"}}}

	chat := openai.ChatCompletionNewParams{
		Model: "m", Messages: []openai.ChatCompletionMessageParamUnion{openai.SystemMessage("be brief"), openai.UserMessage("hello")},
		Tools:       []openai.ChatCompletionToolUnionParam{openai.ChatCompletionFunctionTool(shared.FunctionDefinitionParam{Name: "find", Parameters: schema})},
		Temperature: openai.Float(0.2), ParallelToolCalls: openai.Bool(true), ReasoningEffort: "low", ServiceTier: "auto", Store: openai.Bool(false),
	}
	_, err := client.Chat.Completions.New(r.Context(), chat)
	r.expect("a chat with a function", fmt.Sprint(err), "[200] <nil>")
	chat.ServiceTier = "priority"
	_, err = client.Chat.Completions.New(r.Context(), chat)
	r.expect("a dearer tier", fmt.Sprint(err != nil), "[403] true")

	response := responseParams("m", 100)
	response.Tools = []responses.ToolUnionParam{responses.ToolParamOfFunction("find", schema, true)}
	response.Reasoning.Effort = "low"
	_, err = client.Responses.New(r.Context(), response)
	r.expect("a response with a function", fmt.Sprint(err), "[200] <nil>")
	response.Tools = append(response.Tools, responses.ToolUnionParam{OfImageGeneration: &responses.ToolImageGenerationParam{}})
	_, err = client.Responses.New(r.Context(), response)
	r.expect("a tool with a fee", fmt.Sprint(err != nil), "[403] true")

	message := messageParams("m", 100)
	message.System = []anthropic.TextBlockParam{{Text: "be brief", CacheControl: anthropic.NewCacheControlEphemeralParam()}}
	message.Tools = []anthropic.ToolUnionParam{
		{OfTool: &anthropic.ToolParam{Name: "find", InputSchema: anthropic.ToolInputSchemaParam{Properties: schema["properties"]}}},
		{OfBashTool20250124: &anthropic.ToolBash20250124Param{}},
	}
	r.expect("a message with tools", messageOutcome(claude.Messages.New(r.Context(), message)), "[200] "+said)
	message.Tools = append(message.Tools, anthropic.ToolUnionParam{OfWebSearchTool20250305: &anthropic.WebSearchTool20250305Param{}})
	r.expect("a search", messageOutcome(claude.Messages.New(r.Context(), message)), "[403] permission_error")
}
